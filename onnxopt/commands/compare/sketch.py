"""A few numbers that stand for a tensor, so that two models' values can be paired by content and not by name."""

from __future__ import annotations

import bisect
import functools
import itertools
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from onnxopt.graph import Array

_POINTS = 128
_NEIGHBOURS = 24  # how many values of similar magnitude, on either side, are tried as a value's counterpart
_ORDERS = 120  # all those of five axes
_HUGE = 1e39  # stands for infinity, and twice as much for NaN
_FILL = 1e30  # from here on a number stands for infinity, and says nothing of a tensor's scale
_ROUNDING = {"float16": 2.0**-11, "bfloat16": 2.0**-8}


class Sketch(NamedTuple):
    dtype: np.dtype[np.generic]
    shape: tuple[int, ...]
    size: int
    quantiles: Array
    """The means of equal runs of the sorted elements, which no change of layout affects."""
    samples: Array
    """The elements at fixed places, which a transposition changes."""

    @property
    def rounding(self) -> float:
        """The distance below which a difference is noise."""
        return _ROUNDING.get(self.dtype.name, 2.0**-24)

    def points(self, ordered: bool) -> Array:
        return self.samples if ordered else self.quantiles


class Match(NamedTuple):
    name: str | None
    distance: float
    """The mean relative difference, where 1 means nothing in common."""


NO_MATCH = Match(None, 1.0)


def sketch(value: object) -> Sketch | None:
    """None for what is not a tensor of real numbers."""
    if not isinstance(value, np.ndarray) or value.dtype.kind in "OUSc" or not value.size:
        return None
    samples = _finite(value.flat[_places(value.size)])
    flat = np.sort(value if value.dtype == np.float32 else value.astype(np.float64), None)
    flat = flat if np.isfinite(flat[[0, -1]]).all() else _finite(flat)
    edges = np.arange(len(samples) + 1) * flat.size // len(samples)
    quantiles = np.add.reduceat(flat, edges[:-1], dtype=np.float64) / np.diff(edges)
    return Sketch(value.dtype, value.shape, value.size, quantiles, samples)


def _finite(array: Array) -> Array:
    return np.nan_to_num(array.astype(np.float64), copy=False, nan=2 * _HUGE, posinf=_HUGE, neginf=-_HUGE)


@functools.lru_cache(256)
def _places(size: int) -> Array:
    return np.random.default_rng(0).choice(size, min(_POINTS, size), replace=False)


def best_order(array: Array, target: Sketch) -> tuple[tuple[int, ...], float]:
    """The transposition after which an array's elements are most like the sketched ones, and their distance then."""
    orders = list(itertools.islice(itertools.permutations(range(array.ndim)), _ORDERS))
    samples = np.stack([array.transpose(order).flat[_places(array.size)] for order in orders])
    distances = _distances(target.samples, _finite(samples))
    return orders[distances.argmin()], float(distances.min())


def _distances(points: Array, others: Array) -> Array:
    """Each point is weighed against its own magnitude, so that a mask's huge elements do not drown the rest."""
    magnitudes = np.sort(np.abs(points[(points != 0) & (np.abs(points) < _FILL)]))
    typical = magnitudes[len(magnitudes) // 4] if len(magnitudes) else np.finfo(np.float64).tiny
    return np.asarray(np.mean(np.abs(others - points) / (np.maximum(np.abs(others), np.abs(points)) + typical), -1))


def nearest(ours: Mapping[str, Sketch], theirs: Mapping[str, Sketch], *, ordered: bool) -> dict[str, Match]:
    """For each of our values, the closest of theirs with as many elements; if `ordered`, with the same shape too."""

    def group(item: Sketch) -> object:
        return item.shape if ordered else item.size

    def magnitude(item: Sketch) -> float:
        return float(np.log1p(np.abs(item.points(ordered))).mean())

    groups: dict[object, list[tuple[float, int, str]]] = defaultdict(list)
    for place, (name, item) in enumerate(theirs.items()):
        bisect.insort(groups[group(item)], (magnitude(item), place, name))
    matches = {}
    for name, item in ours.items():
        peers = groups[group(item)]
        at = bisect.bisect(peers, (magnitude(item),))
        names = [name] if name in theirs and group(theirs[name]) == group(item) else []
        names += [peer for _, _, peer in peers[max(at - _NEIGHBOURS, 0) : at + _NEIGHBOURS]]
        matches[name] = NO_MATCH
        if names:
            distances = _distances(item.points(ordered), np.stack([theirs[peer].points(ordered) for peer in names]))
            matches[name] = Match(names[distances.argmin()], float(distances.min()))
    return matches
