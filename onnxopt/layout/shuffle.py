"""The canonical form of any chain of reshapes and transposes.

Reshapes only regroup a row-major sequence, so all that a chain does to the data is in its transposes. Each is a
`Step` over the fewest possible factors, and steps merge wherever their factors have a common refinement.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from onnxopt.symbolic import Dim, Shape, divide_exactly

Groups = tuple[tuple[int, ...], ...]
Piece = tuple[int, int]
"""An axis, and the position of one of its factors."""
_IMAGE_RANK = 4


def inverse_of(perm: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(perm)), key=perm.__getitem__))


@functools.lru_cache(maxsize=1 << 14)
def refine(a: Shape, b: Shape) -> tuple[Shape, Groups, Groups] | None:
    """The coarsest factors that both shapes are groupings of, and each shape's grouping. A unit axis has no factor.

    A dimension is split only where divisibility is proven, so (6, 4) and (4, 6) have no refinement.
    """
    factors: list[Dim] = []
    groups: list[list[list[int]]] = [[[] for _ in a], [[] for _ in b]]
    pending = [[(axis, dim) for axis, dim in enumerate(shape) if dim != 1][::-1] for shape in (a, b)]
    while all(pending):
        x, y = pending[0][-1][1], pending[1][-1][1]
        factor = x if x == y or divide_exactly(y, x) else y
        for side, grouping in zip(pending, groups, strict=True):
            axis, dim = side.pop()
            rest = 1 if dim == factor else divide_exactly(dim, factor)
            if not rest:
                return None
            grouping[axis].append(len(factors))
            if rest != 1:
                side.append((axis, rest))
        factors.append(factor)
    if any(pending):
        return None
    return tuple(factors), tuple(map(tuple, groups[0])), tuple(map(tuple, groups[1]))


class Step(NamedTuple):
    """View the data as `factors`, and transpose them."""

    factors: Shape
    perm: tuple[int, ...]

    @staticmethod
    def of(factors: Sequence[Dim], perm: Sequence[int]) -> tuple[Step, ...]:
        """The step without unit factors and with neighbours that stay together merged; none if nothing moves."""
        kept = {axis: at for at, axis in enumerate(axis for axis, dim in enumerate(factors) if dim != 1)}
        runs: list[tuple[int, Dim]] = []
        previous = -2
        for axis in (axis for axis in perm if axis in kept):
            if kept[axis] == previous + 1:
                runs[-1] = (runs[-1][0], runs[-1][1] * factors[axis])
            else:
                runs.append((axis, factors[axis]))
            previous = kept[axis]
        if len(runs) < 2:
            return ()
        order = inverse_of([axis for axis, _ in runs])
        return (Step(tuple(runs[run][1] for run in order), inverse_of(order)),)

    @property
    def result(self) -> Shape:
        return tuple(self.factors[axis] for axis in self.perm)

    def inverse(self) -> Step:
        return Step(self.result, inverse_of(self.perm))

    def then(self, other: Step) -> tuple[Step, ...] | None:
        """At most one step that does both, or None if it takes two."""
        if not (refined := refine(self.result, other.factors)):
            return None
        factors, mine, theirs = refined
        before = [factor for axis in inverse_of(self.perm) for factor in mine[axis]]
        position = inverse_of(before)
        return Step.of([factors[f] for f in before], [position[f] for axis in other.perm for f in theirs[axis]])


class Shuffle(NamedTuple):
    """A rearrangement of a tensor of shape `source` into one of shape `target`."""

    source: Shape
    steps: tuple[Step, ...]
    target: Shape

    @staticmethod
    @functools.lru_cache(maxsize=1 << 12)
    def reshape(source: Shape, target: Shape) -> Shuffle:
        return Shuffle(source, (), target)

    @staticmethod
    @functools.lru_cache(maxsize=1 << 12)
    def identity(shape: Shape) -> Shuffle:
        return Shuffle(shape, (), shape)

    @staticmethod
    @functools.lru_cache(maxsize=1 << 12)
    def transpose(source: Shape, perm: tuple[int, ...]) -> Shuffle:
        return Shuffle(source, Step.of(source, perm), tuple(source[axis] for axis in perm))

    @property
    def is_identity(self) -> bool:
        return not self.steps and self.source == self.target

    def inverse(self) -> Shuffle:
        return _inverse(self)

    def then(self, other: Shuffle) -> Shuffle:
        return _composed(self, other)

    def apply(self, array: Any) -> Any:
        """Shuffle a NumPy array. Every dimension must be a number."""
        for step in self.steps:
            array = array.reshape(step.factors).transpose(step.perm)
        return array.reshape(self.target)


@functools.lru_cache(maxsize=1 << 14)
def _inverse(shuffle: Shuffle) -> Shuffle:
    return Shuffle(shuffle.target, tuple(step.inverse() for step in reversed(shuffle.steps)), shuffle.source)


@functools.lru_cache(maxsize=1 << 14)
def _composed(first: Shuffle, second: Shuffle) -> Shuffle:
    if not first.steps:
        return Shuffle(first.source, second.steps, second.target)
    steps = list(first.steps)
    for step in second.steps:
        pending: tuple[Step, ...] = (step,)
        while pending and steps and (both := steps[-1].then(pending[0])) is not None:
            steps.pop()
            pending = both
        steps += pending
    return Shuffle(first.source, tuple(steps), second.target)


@functools.lru_cache(maxsize=1 << 14)
def factorize(shuffle: Shuffle) -> tuple[tuple[Shape, ...], tuple[tuple[Piece, ...], ...]] | None:
    """The factors of each source axis, and the pieces that make each target axis, if the shuffle is that simple."""
    if len(shuffle.steps) > 1:
        return None
    step = shuffle.steps[0] if shuffle.steps else Step(shuffle.source, tuple(range(len(shuffle.source))))
    if not (first := refine(shuffle.source, step.factors)):
        return None
    coarse, of_axis, of_step = first
    order = [factor for axis in step.perm for factor in of_step[axis]]
    if not (second := refine(tuple(coarse[factor] for factor in order), shuffle.target)):
        return None
    fine, of_coarse, of_target = second
    position = inverse_of(order)
    parts = [[f for factor in factors for f in of_coarse[position[factor]]] for factors in of_axis]
    piece = {f: (axis, k) for axis, factors in enumerate(parts) for k, f in enumerate(factors)}
    splits = tuple(tuple(fine[f] for f in factors) for factors in parts)
    return splits, tuple(tuple(piece[f] for f in factors) for factors in of_target)


class Move(NamedTuple):
    """One operator: a transpose, or a reshape if `perm` is None, and the shape that it gives."""

    perm: tuple[int, ...] | None
    shape: Shape


def as_transpose(source: Shape, step: Step, target: Shape) -> tuple[int, ...] | None:
    """The step as a permutation of the source's own axes, with unit axes where the target has them if it can.

    Otherwise they keep their places, except where an image's last axis moves. An inner one then goes with the axis
    after it, which gives the permutations between channels first and last that runtimes have kernels for.
    """
    refined = refine(source, step.factors)
    if not refined or any(len(group) > 1 for group in refined[1]):
        return None
    axis_of = {group[0]: axis for axis, group in enumerate(refined[1]) if group}
    perm = [axis_of[factor] for moved in step.perm for factor in refined[2][moved]]
    units = [axis for axis, dim in enumerate(source) if dim == 1]
    wanted = [axis for axis, dim in enumerate(target) if dim == 1]
    fits = len(source) == len(target) and len(units) == len(wanted)
    keeps_places = fits or len(source) != _IMAGE_RANK or perm[-1] == max(perm)
    inner = [] if keeps_places else [axis for axis in units if min(perm) < axis < max(perm)]
    for axis in reversed(inner):
        perm.insert(perm.index(axis + 1), axis)
    for at, axis in zip(wanted if fits else units, units, strict=True):
        if axis not in inner:
            perm.insert(at, axis)
    return tuple(perm)


def _moves(shuffle: Shuffle) -> Iterator[Move]:
    """Where there is a choice the transpose comes last, since a reader can often take a transposed operand."""
    shape, target = shuffle.source, shuffle.target
    for at, step in enumerate(shuffle.steps, 1):
        perm = as_transpose(shape, step, target)
        if at == len(shuffle.steps) and (perm is None or tuple(shape[axis] for axis in perm) != target):
            back = as_transpose(target, step.inverse(), shape)
        else:
            back = None
        if back is not None or perm is None:
            shape = step.factors if back is None else tuple(target[axis] for axis in back)
            perm = step.perm if back is None else inverse_of(back)
            yield Move(None, shape)
        shape = tuple(shape[axis] for axis in perm)
        yield Move(perm, shape)
    if shape != target:
        yield Move(None, target)


@functools.lru_cache(maxsize=1 << 14)
def decompose(shuffle: Shuffle) -> tuple[Move, ...]:
    """The fewest reshapes and transposes that perform a shuffle."""
    return tuple(_moves(shuffle))
