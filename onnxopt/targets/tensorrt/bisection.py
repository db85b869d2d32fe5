"""The smallest subgraph on which a build fails as it did on the whole model.

The search is delta debugging: drop each half of the nodes, then each quarter, and so on down to single nodes, and keep
a drop whenever the rest still fails with the same message. One faulty node among n takes at most 2 log n builds, each
of a smaller model than the one before.
"""

from __future__ import annotations

import functools
import re
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx
from onnx import TensorProto, helper

from onnxopt.analysis.shapes import Shapes
from onnxopt.errors import InputError
from onnxopt.graph import Value, label, load, save
from onnxopt.graph.types import FLOATS
from onnxopt.runtime.isolation import Progress
from onnxopt.runtime.runner import RunError
from onnxopt.symbolic import Atom, Dim, Expr, evaluate
from onnxopt.targets.tensorrt.limits.size_origins import host_values
from onnxopt.targets.tensorrt.runtime.engines import Trial
from onnxopt.targets.tensorrt.runtime.options import Profile, Span

FAILING = "failing.onnx"
SECONDS = 300
"""After this long, no further build is started."""
_COMPARED = 100  # characters of a message; later ones tend to name tensors that depend on the cut
_AT_THE_INTERFACE = FLOATS | {TensorProto.BOOL, TensorProto.INT32, TensorProto.INT64}
_SIZES_FROM_DATA = (8, 16, 32)
"""The range of a size that depends on data, where a cut makes it the size of an input."""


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
        before = len(kept)
        size = (min(size, before) + 1) // 2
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
    """Find the smallest subgraph that fails with this error, and leave it in `file`."""
    subgraphs = _Subgraphs(model, profiles)
    deadline = time.monotonic() + SECONDS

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


class _Subgraphs:
    """The subgraphs of one model. A node is given by its position in `nodes`, and takes its own subgraphs along."""

    def __init__(self, path: Path, profiles: Sequence[Profile]) -> None:
        model = load(path)
        Shapes(model)
        self._path, self._profiles, self._graph = path, profiles, model.graph
        self.nodes = model.graph.sorted()
        self._positions = {node: position for position, node in enumerate(self.nodes)}
        self._host = host_values(model.graph)
        self._size_names: dict[Dim, str] = {}

    def _may_be_input(self, value: Value) -> bool:
        """TensorRT treats constants, shape arithmetic and quantized values differently from inputs."""
        is_plain = value.type.shape is not None and value.dtype in _AT_THE_INTERFACE
        return is_plain and not value.const and value not in self._host and not value.made_by("DequantizeLinear")

    def closure(self, positions: Iterable[int]) -> frozenset[int]:
        """These nodes, and those that make what cannot be given to them as an input."""
        found, pending = set[int](), list(positions)
        while pending:
            if (position := pending.pop()) not in found:
                found.add(position)
                operands = (value for value in self.nodes[position].operands() if not self._may_be_input(value))
                pending += (self._positions[value.producer] for value in operands if value.producer)
        return frozenset(found)

    def write(self, closure: Collection[int], destination: Path) -> list[Profile]:
        """Save these nodes as a model. Returns its profiles."""
        nodes = [self.nodes[position] for position in sorted(closure)]
        made = dict.fromkeys(value for node in nodes for value in node.outputs if value.name)
        read = dict.fromkeys(value for node in nodes for value in node.operands() if value and not value.const)
        inputs = [value for value in read if value not in made]
        leaving = {value for value in made if value.uses and value not in read and not value.const}
        outputs = [value for value in made if value in self._graph.outputs or value in leaving]
        model = load(self._path)
        defined = (*model.graph.inputs, *(value for node in model.graph.nodes for value in node.outputs))
        copies = {value.name: value for value in defined}
        model.graph.keep_between(
            {copies[value.name]: self._declaration(value) for value in inputs},
            {copies[value.name]: self._declaration(value) for value in outputs},
        )
        save(model, destination)
        return [self._profile(whole, inputs) for whole in self._profiles]

    def _declaration(self, value: Value) -> onnx.ValueInfoProto:
        shape = None if value.type.shape is None else [self._declared(size) for size in value.shape]
        return helper.make_tensor_value_info(value.name or "", value.dtype, shape)

    def _declared(self, size: Dim) -> int | str:
        if isinstance(size, int):
            return size
        is_symbol = size.atom and size.atom.kind == "symbol"
        return self._size_names.setdefault(size, str(size) if is_symbol else f"size_{len(self._size_names)}")

    def _profile(self, whole: Profile, inputs: Sequence[Value]) -> Profile:
        symbols: dict[Atom, Sequence[int]] = {}
        for value in self._graph.inputs:
            ranges = zip(*whole.shapes.get(value.name or "", ()), strict=True)
            for size, ends in zip(value.type.shape or (), ranges, strict=False):
                if isinstance(size, Expr) and size.atom:
                    symbols[size.atom] = ends
        names = [value.name or "" for value in inputs if not value.default]
        shapes = {value.name or "": _span(value, symbols) for value in inputs if value.producer}
        shapes |= {name: whole.shapes[name] for name in names if name in whole.shapes}
        return Profile(shapes, {name: whole.values[name] for name in names if name in whole.values})


def _span(value: Value, symbols: Mapping[Atom, Sequence[int]]) -> Span:
    def at(size: Dim, end: int) -> int:
        return max(evaluate(size, lambda leaf: symbols.get(leaf, _SIZES_FROM_DATA)[end]), 0)

    ranges = [sorted(at(size, end) for end in range(3)) for size in value.shape]
    return Span(*(tuple(ends[end] for ends in ranges) for end in range(3)))
