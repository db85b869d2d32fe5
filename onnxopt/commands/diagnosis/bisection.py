"""The smallest subgraph on which a build fails as it did on the whole model.

The search is delta debugging: drop each half of the nodes, then each quarter, and so on down to single nodes, and keep
a drop whenever the rest still fails with the same message. One faulty node among n takes at most 2 log n builds, each
of a smaller model than the one before.
"""

from __future__ import annotations

import functools
import re
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from onnxopt.analysis.blockers import label
from onnxopt.commands.diagnosis.subgraphs import Subgraphs
from onnxopt.errors import InputError
from onnxopt.runtime.isolation import Progress
from onnxopt.runtime.runner import RunError
from onnxopt.runtime.tensorrt.options import Profile, Span
from onnxopt.runtime.tensorrt.trials import Trial

SECONDS = 300
"""After this long, no further build is started."""
_COMPARED = 100  # characters of a message; later ones tend to name tensors that depend on the cut


@dataclass(frozen=True)
class FailingSubgraph:
    nodes: Sequence[str]
    ops: Sequence[str]
    shapes: Mapping[str, Span]
    """The least, typical and greatest shape of each of its inputs, with which it fails."""
    minimal: bool
    """Whether no one node can be dropped. False if the search ran out of time."""
    saved: Path | None = None


def _kind(message: str) -> str:
    """A message without the numbers that TensorRT gives its layers."""
    return re.sub(r"\d+", "", message)[:_COMPARED]


def reduce(items: Sequence[int], fails: Callable[[Sequence[int]], bool], has_time: Callable[[], bool]) -> list[int]:
    """A part of the items that still fails, and from which no single one can be dropped if there is time."""
    kept, size = list(items), len(items)
    while len(kept) > 1:
        size, before = (min(size, len(kept)) + 1) // 2, len(kept)
        for start in reversed(range(0, len(kept), size)):
            rest = kept[:start] + kept[start + size :]
            if not has_time():
                return kept
            if rest and fails(rest):
                kept = rest
        if size == 1 and len(kept) == before:
            break
    return kept


def smallest_failing(
    model: Path, profiles: Sequence[Profile], error: str, trial: Trial, file: Path, progress: Progress | None
) -> FailingSubgraph:
    """Leaves the subgraph in `file`."""
    subgraphs, deadline = Subgraphs(model, profiles), time.monotonic() + SECONDS

    @functools.cache
    def fails(closure: frozenset[int]) -> bool:
        if progress:
            progress(f"Looking for the nodes that fail, among {len(closure)}")
        try:
            trial(file, subgraphs.write(closure, file), ())
        except (RunError, InputError) as failure:
            return _kind(str(failure)) == _kind(error)
        return False

    def has_time() -> bool:
        return time.monotonic() < deadline

    everything = [position for position, node in enumerate(subgraphs.nodes) if node.op != "Constant"]
    closure = subgraphs.closure(reduce(everything, lambda some: fails(subgraphs.closure(some)), has_time))
    nodes = [subgraphs.nodes[position] for position in everything if position in closure]
    shapes = subgraphs.write(closure, file)[0].shapes
    return FailingSubgraph(list(map(label, nodes)), [node.op for node in nodes], shapes, has_time())
