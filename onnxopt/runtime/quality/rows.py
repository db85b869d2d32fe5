"""An output as a table, with a row for each position and a column for each channel, and means over its rows."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from onnxopt.data import Feed

Array: TypeAlias = NDArray[Any]
_WORST_ELEMENTS = 64  # the worst of fewer numbers is only the tail of the noise
_WORST_SAMPLES = 3  # so that one ruined row shows, and one row that is merely unlucky does not
_WORST_SHARE = 1 / 16  # of a sample's rows, at most


class Rows(NamedTuple):
    """One sample's rows of one output, from the original and from the model that is judged."""

    expected: Array
    actual: Array
    groups: Sequence[Array]
    """Masks of the rows whose mean must meet the bound. Padding is in no group, or in one of its own."""


def as_tensor(value: Any) -> Array | None:
    """A tensor as it is, a map as a row, and a sequence as the rows of all its elements. None if it has no elements."""
    if isinstance(value, dict):
        value = np.array([[value[key] for key in sorted(value)]])
    elif isinstance(value, list):
        parts = [np.atleast_1d(part) for part in map(as_tensor, value) if part is not None]
        widths = {part.shape[-1] for part in parts}
        width = widths.pop() if len(widths) == 1 else 1
        value = np.concatenate([part.reshape(-1, width) for part in parts]) if parts else None
    if not isinstance(value, np.ndarray) or not value.size:
        return None
    return np.stack([value.real, value.imag], -1) if value.dtype.kind == "c" else value


def is_float(tensor: Array) -> bool:
    return tensor.dtype.kind not in "biuOUS"


def table(tensor: Array, axis: int | None) -> Array:
    """The channels lie along `axis`. With None, each element is a row."""
    floats = tensor if tensor.dtype == np.float64 else tensor.astype(np.float32, copy=False)
    if axis is None or -axis > tensor.ndim:
        return floats.reshape(-1, 1)
    return np.moveaxis(floats, axis, -1).reshape(-1, tensor.shape[axis])


def informative(rows: Array) -> Array:
    """A mask of the rows that carry something. Padding is a run of equal rows, of which the first stands for all."""
    is_new = np.ones(len(rows), bool)
    is_new[1:] = rows[1:, 0] != rows[:-1, 0]
    undecided = np.flatnonzero(~is_new)
    is_new[undecided] = (rows[undecided] != rows[undecided - 1]).any(1)
    return is_new


def row_groups(expected: Array, shape: Sequence[int], axis: int | None, sample: Feed) -> list[Array]:
    """The informative rows, and their two sides by each input of zeros and ones that has an entry for every row.

    Such an input may mark padding either way, and what a model gives for padding need not be constant.
    """
    everything = informative(expected)
    positions = [size for at, size in enumerate(shape) if at - len(shape) != axis and size > 1]
    groups = [everything]
    for value in sample.values():
        if not isinstance(value, np.ndarray) or [size for size in value.shape if size > 1] != positions:
            continue
        is_on, is_off = value.ravel() == 1, value.ravel() == 0
        if positions and np.all(is_on | is_off):
            groups += [everything & side for side in (is_on, is_off) if np.any(everything & side)]
    return groups


class RowErrors:
    """Collects one error for each row, and gives their mean and that of the worst rows."""

    def __init__(self) -> None:
        self._means: list[float] = []
        self._worst: list[float] = []

    def add(self, errors: Array, rows: Rows, importance: Array | float = 1) -> None:
        self._means.append(max(float(errors[group].mean()) for group in rows.groups))
        enough = math.ceil(_WORST_ELEMENTS / rows.expected.shape[1])
        count = max(min(enough, int(_WORST_SHARE * rows.groups[0].sum())), 1)
        self._worst.append(float(np.partition(errors * importance, -count)[-count:].mean()))

    def worst(self) -> float:
        return statistics.fmean(sorted(self._worst)[-_WORST_SAMPLES:] or [0.0])

    def mean(self, margin: float) -> float:
        """Over the samples, raised by `margin` standard errors."""
        if not self._means:
            return 0.0
        standard_error = float(np.std(self._means)) / math.sqrt(max(len(self._means) - 1, 1))
        return statistics.fmean(self._means) + margin * standard_error
