"""Derives samples from what is known of a model's inputs, without running the model."""

from __future__ import annotations

import collections
import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from onnxopt.data import Feed
from onnxopt.data.axes import symbols_by_label, untied
from onnxopt.data.dataset import Dataset
from onnxopt.data.generation import generate
from onnxopt.data.specs import InputSpec, sizes_of, symbols_of
from onnxopt.errors import InputError
from onnxopt.sizing import Constraint, Relation, Sizes, SizeSpace, size_of
from onnxopt.sizing.constraints import names_in
from onnxopt.sizing.untying import untied_sizes
from onnxopt.symbolic import Dim

_VERBS = {Relation.EQUAL: "equal", Relation.BROADCASTS: "equal or broadcast with", Relation.AT_MOST: "be at most"}


@dataclass(frozen=True)
class Axes:
    """A model's sizes with a symbol for each dynamic axis, whatever its name."""

    space: SizeSpace
    """Its symbols are the axes' labels."""
    names: Mapping[str, str]
    """The declared name for each label."""


@dataclass(frozen=True)
class InputGenerator:
    """With the given samples, or else with generated ones that have these sizes."""

    specs: Sequence[InputSpec]
    space: SizeSpace
    given: Dataset = field(default_factory=Dataset)
    sizes: Sizes = field(default_factory=dict)
    custom_op_libs: Sequence[Path] = ()
    keeps_sizes: bool = False
    """Whether further samples may differ from the first only in their switches."""
    time_limit: float = math.inf
    """The seconds that a run on generated inputs may take."""
    memory: int | None = None
    """The bytes that ONNX Runtime may take, where no size is the user's."""
    typical: bool = False
    """Whether sizes that are left open should be realistic rather than small."""
    axes: Axes | None = None
    """With these, samples are added in which axes of one name differ."""

    def flags_of(self, feed: Feed) -> dict[str, bool]:
        return {name: bool(np.any(feed[name])) for name in self.space.flags if name in feed}

    def space_around(self, feed: Feed) -> SizeSpace:
        """The size constraints, without those that this valid sample violates."""
        return self.space.consistent_with(sizes_of(self.specs, feed), self.flags_of(feed))

    def resized(self, feed: Feed, changes: Sizes) -> Feed:
        """The sample with some sizes changed, and with those that depend on them."""
        return generate(self.specs, self.space_around(feed).near(sizes_of(self.specs, feed), changes), like=feed)

    def untied_feeds(self, feed: Feed) -> Iterator[tuple[Feed, dict[str, int]]]:
        """Variations of a valid sample, in which axes of one name differ. Each comes with its sizes."""
        if self.axes is None:
            return
        symbols, by_symbol = symbols_by_label(self.specs), sizes_of(self.specs, feed)
        specs = untied(self.specs, symbols)
        sizes = {label: size for label, size in sizes_of(specs, feed).items() if label in symbols}
        for varied in untied_sizes(self.axes.space.with_flags(self.flags_of(feed)), self.axes.names, sizes):
            with contextlib.suppress(InputError):  # too large to generate
                yield generate(specs, by_symbol | varied, like=feed), by_symbol | _by_majority(varied, symbols)

    def candidates(self) -> Iterator[dict[str, int]]:
        return self.space.candidates(self.sizes, self.typical)

    def first_feed(self) -> Feed:
        """The sample at the generator's sizes, which no run has confirmed."""
        if self.given:
            return self.resized(self.given[0], self.sizes) if self.sizes else self.given[0]
        return generate(self.specs, next(self.candidates()))

    def with_corners(self, feeds: Sequence[Feed]) -> list[Feed]:
        """The samples, and up to two more, so that the least of all sizes are valid together, and the greatest too.

        A TensorRT profile needs that. One sample has the shortest cache and another the fewest new tokens, so the
        shortest mask must be shorter than in either.
        """
        space, seen, corners = self.space, [sizes_of(self.specs, feed) for feed in feeds], []
        for feed, sizes in zip(feeds, seen, strict=True):
            space = space.consistent_with(sizes, self.flags_of(feed))
        for extreme in (min, max):
            corner = {name: extreme(sizes.get(name, size) for sizes in seen) for name, size in seen[0].items()}
            derived = space.with_flags(self.space.flags).derived(corner)
            fitting = {name: extreme(size, max(int(derived[name]), 0)) for name, size in corner.items()}
            if fitting != corner:
                with contextlib.suppress(InputError):  # too large to generate
                    corners.append(generate(self.specs, fitting, like=feeds[0]))
        return [*feeds, *corners]

    def conflict(self, sizes: Sizes, feed: Feed | None = None) -> str:
        """Which inputs do not fit together at these sizes, and where. Empty if the graph shows no conflict."""
        broken = self.space.with_flags(self.flags_of(feed or {})).conflict(sizes)
        return "" if broken is None else self._explain(broken, sizes)

    def _explain(self, broken: Constraint, sizes: Sizes) -> str:
        def with_value(dim: Dim) -> str:
            return str(dim) if isinstance(dim, int) else f"{dim} = {size_of(dim, sizes)}"

        symbols = [*sorted(names_in(broken.left)), *sorted(names_in(broken.right))]
        holders = (next((spec for spec in self.specs if name in symbols_of([spec])), None) for name in symbols)
        *others, last = dict.fromkeys(repr(spec.name) for spec in holders if spec)
        subject = (
            f"The inputs {', '.join(others)} and {last} conflict at" if others else f"The input {last} does not fit"
        )
        need = f"{with_value(broken.left)} to {_VERBS[broken.relation]} {with_value(broken.right)}"
        return f"{subject} {broken.node}, which needs {need}."


def _by_majority(sizes: Sizes, symbols: Mapping[str, str]) -> dict[str, int]:
    """Sizes by label, in brief: each symbol has the size of most of its axes, and only the others are listed."""
    counts = collections.Counter((symbols[label], size) for label, size in sizes.items())
    brief: dict[str, int] = {}
    for (name, size), _ in counts.most_common():
        brief.setdefault(name, size)
    return brief | {label: size for label, size in sizes.items() if size != brief[symbols[label]]}
