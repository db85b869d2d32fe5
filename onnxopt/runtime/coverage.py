"""Which branches a model's runs take, and a search for samples that take the others. It is for a child process.

The model has a marker node in each branch. ONNX Runtime's profile lists every node that ran, however deep it lies.
"""

from __future__ import annotations

import contextlib
import itertools
import re
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from onnxopt.data import Feed
from onnxopt.data.generator import InputGenerator
from onnxopt.data.specs import InputSpec, around, symbols_of, with_setting
from onnxopt.errors import InputError
from onnxopt.runtime.isolation import notify
from onnxopt.runtime.ort import OrtRunner
from onnxopt.runtime.runner import RunError

if TYPE_CHECKING:
    from onnxopt.data.switches import Condition

MARKER = "onnxopt_branch_{}_"
_MARKED = re.compile(MARKER.format(r"(\d+)"))
_ROUNDS, _TRIES_PER_ROUND = 3, 48
_SMALL_SIZE = 64  # a larger threshold is not tried as a size


def explore(
    marked: Path, generator: InputGenerator, conditions: Sequence[Condition], given: Sequence[Feed]
) -> tuple[list[Feed], list[int]]:
    """Samples that take branches which the given ones do not, and the branches that none takes.

    `conditions` has an entry for each branch. A sample that takes a new branch is varied in turn, for those within it.
    """
    missed = set(range(len(conditions))).difference(*_taken(marked, generator, given))
    found: list[Feed] = []
    others: Sequence[Feed] = generator.given.spread(_TRIES_PER_ROUND) if missed else []
    for feed, branches in zip(others, _taken(marked, generator, others), strict=True):
        if branches & missed:  # one of the user's own samples is the best evidence
            missed -= branches
            found.append(feed)
    bases = [given[0]]
    for _ in range(_ROUNDS):
        variations = (_variations(generator, base, conditions[branch]) for base in bases for branch in sorted(missed))
        candidates = list(itertools.islice(_distinct(variations), _TRIES_PER_ROUND))
        bases = []
        for feed, branches in zip(candidates, _taken(marked, generator, candidates), strict=True):
            if branches & missed:
                missed -= branches
                bases.append(feed)
        found += bases
    return found, sorted(missed)


def _taken(marked: Path, generator: InputGenerator, runs: Sequence[Feed]) -> list[set[int]]:
    """The branches of each run. One that fails takes none."""
    if not runs:
        return []
    succeeded = []
    with tempfile.TemporaryDirectory(prefix="onnxopt-") as folder:
        libraries, profile = generator.custom_op_libs, Path(folder, "profile")
        with OrtRunner(marked, optimize=False, custom_op_libs=libraries, profile_to=profile) as runner:
            for index, feed in enumerate(runs):
                notify("Looking for inputs that take every branch")
                with contextlib.suppress(RunError):
                    runner.run_within(generator.time_limit, feed)
                    succeeded.append(index)
            events = runner.end_profile()
    taken: list[set[int]] = [set() for _ in runs]
    markers: set[int] = set()
    ends = iter(range(len(runs)))
    for event in events:
        if event["name"] == "model_run":
            taken[next(ends)], markers = markers, set()
        elif match := _MARKED.search(event["name"]):
            markers.add(int(match[1]))
    return [branches if index in succeeded else set() for index, branches in enumerate(taken)]


def _variations(generator: InputGenerator, base: Feed, condition: Condition) -> Iterator[tuple[object, Feed]]:
    """The base with one input or one size changed, each with a key that says how."""
    specs = [spec for spec in generator.specs if spec.name in condition.inputs]
    for number in around(condition.thresholds):
        for spec in specs:
            for index, feed in enumerate(_near(number, spec, base)):
                yield (id(base), spec.name, number, index), feed
        if not generator.keeps_sizes and number == int(number) and 1 <= number <= _SMALL_SIZE:
            for symbol in symbols_of(specs):
                with contextlib.suppress(InputError):
                    yield (id(base), symbol, number), generator.resized(base, {symbol: int(number)})


def _near(number: float, spec: InputSpec, base: Feed) -> Iterator[Feed]:
    """Data goes above a number, below it and close to it. It stays varied, since a constant row magnifies rounding."""
    data = base.get(spec.name)
    if isinstance(data, np.ndarray) and data.dtype.kind == "f" and data.size > 1:
        for offset in (np.abs(data), -np.abs(data), data / 100):
            yield {**base, spec.name: (number + offset).astype(data.dtype)}
    elif (feed := with_setting(base, spec, number)) is not None:
        yield feed


def _distinct(variations: Iterator[Iterator[tuple[object, Feed]]]) -> Iterator[Feed]:
    """From each source in turn, so that a limit on their number starves none."""
    seen = set()
    for key, feed in filter(None, itertools.chain.from_iterable(itertools.zip_longest(*variations))):
        if key not in seen:
            seen.add(key)
            yield feed
