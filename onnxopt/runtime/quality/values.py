"""An output read as numbers.

A detector's row holds a box in pixels and then scores from 0 to 1. Any one similarity of such rows sees only the
boxes. So each channel is first centred on its median, and divided by its typical distance from that. Two rows a and b
then differ by |a − b|² / 2|a|². That is 1 − cos(a, b) if they are equally long, and it also sees a change of length.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import numpy as np

from onnxopt.runtime.quality.bounds import Part
from onnxopt.runtime.quality.rows import Array, RowErrors, Rows, informative

Form = Literal["plain", "logits", "distribution"]
"""A row of logits may be shifted as a whole, and a distribution is compared by log(p) + 20p, which sees
both the unlikely classes and the confidence in the likely ones."""

_ROWS_FOR_A_CENTRE, _ROWS_FOR_A_SCALE = 4, 8
_LEAST_FILL, _FILL_GAP = 50, 20
_NEGLIGIBLE_PROBABILITY, _WEIGHT_OF_LIKELY = 1e-3, 20
_LEAST_PEAK, _LEAST_LOG_PEAK = 0.25, 8.0
"""A probability, or its logarithm, that never moves this far is judged as if it did. Nobody reads a score of 0.001."""
_ROUNDING = 1e-6  # of a channel's centre
_SCALE_OF_ZEROS = 0.01  # for an output that is 0 everywhere
_SHORTEST_ROW = 0.25  # of the mean squared length; a row at the centre has no direction to keep
_MINUS_INFINITY = -9000  # and below. A conversion may replace one such fill by another.
_LEAST_IMPORTANCE = 0.2
_CHANNEL_ALLOWANCE = 5
_PRIOR_ROWS = 4  # without error, so that the worst of a thousand channels is not condemned by two or three rows


@dataclass(frozen=True)
class Channels:
    """Where the original's values lie. Each array has an entry for each channel, or one if their number varies."""

    form: Form
    centre: Array
    scale: Array
    fill: Array
    """The magnitude from which a value stands for "masked", as -10000 does among scores of about 1."""
    energy: Array
    """The mean square of the scaled values: 1, or less in a channel that is constant or nearly so."""
    row_scale: Array
    """The scale within one row. A rare score has a tiny `scale`, and yet 0.01 for 0.02 does not ruin its row."""
    is_probability: Array


def _transformed(rows: Array, form: Form) -> Array:
    if form == "distribution":
        return np.asarray(np.log(rows.clip(0) + _NEGLIGIBLE_PROBABILITY) + _WEIGHT_OF_LIKELY * rows)
    return rows


def _fill_limits(rows: Array) -> Array:
    """Half the least magnitude in each channel from which all values are fills.

    Fills are large, far above all other values, and either huge or nearly equal.
    """
    limits = np.full(rows.shape[1], np.inf, rows.dtype)
    magnitudes = np.abs(rows)
    candidates = np.flatnonzero(magnitudes.max(0) > _FILL_GAP * magnitudes.min(0))
    candidates = candidates[magnitudes.max(0)[candidates] >= _LEAST_FILL]
    if len(rows) > 1 and len(candidates):
        ordered = np.sort(magnitudes[:, candidates], 0)
        lower, upper = ordered[:-1], ordered[1:]
        is_gap = (upper >= _LEAST_FILL) & (upper / _FILL_GAP > lower) & (lower > 0)
        is_gap &= (upper >= -_MINUS_INFINITY) | (upper >= 0.8 * ordered[-1])
        limits[candidates] = np.where(is_gap, upper / 2, np.inf).min(0)
    return limits


def _deviations(rows: Array, centre: Array, is_fill: Array | None, form: Form) -> Array:
    """From the centre. A fill has none."""
    deviations = rows - centre
    if is_fill is not None:
        deviations[is_fill] = 0
    if form == "logits":
        real = rows.shape[1] if is_fill is None else np.maximum((~is_fill).sum(1, keepdims=True), 1)
        deviations -= deviations.sum(1, keepdims=True) / real
        if is_fill is not None:
            deviations[is_fill] = 0
    return np.asarray(deviations)


def _fills(rows: Array, limits: Array) -> Array | None:
    """A mask of the values that are fills, NaN or infinite. None if there are none."""
    if np.isinf(limits).all() and np.isfinite(rows.sum()):
        return None
    return np.asarray(~(np.abs(rows) < limits))


class ChannelSurvey:
    """The centres come from some of the rows. The scales come from all, since a score may be high in only a few."""

    def __init__(self, some_rows: Array, form: Form, *, has_probabilities: bool, is_centred: bool) -> None:
        """`some_rows` has one column if the number of channels varies."""
        some_rows = _transformed(some_rows, form)
        self._form, self._width = form, some_rows.shape[1]
        self._fill = _fill_limits(np.nan_to_num(some_rows, nan=0, posinf=0, neginf=0))
        self._centre = _transformed(np.zeros(self._width, some_rows.dtype), form)
        if is_centred and len(some_rows) >= _ROWS_FOR_A_CENTRE:
            self._centre = _medians(some_rows, _fills(some_rows, self._fill))
        self._squares, self._peak, self._counts, self._moving = (np.zeros(self._width) for _ in range(4))
        self._is_probability = np.full(self._width, has_probabilities or form == "distribution")

    def add(self, rows: Array) -> None:
        rows, width = _transformed(rows, self._form), self._width
        is_fill = _fills(rows, self._fill)
        distances = np.abs(_deviations(rows, self._centre, is_fill, self._form)).reshape(-1, width)
        self._squares += np.einsum("ij,ij->j", distances, distances, dtype=np.float64)
        self._peak = np.maximum(self._peak, distances.max(0))
        self._moving += np.count_nonzero(distances, 0)
        self._counts += len(distances) - (0 if is_fill is None else is_fill.reshape(-1, width).sum(0))
        if self._form == "plain" and self._is_probability.any():
            self._is_probability &= ((rows >= 0) & (rows <= 1)).reshape(-1, width).all(0)

    def result(self) -> Channels:
        counts = np.maximum(self._counts, 1)
        spread = np.sqrt(self._squares / counts)
        scale = _scales(spread, self._centre, self._moving / counts, self._moving < _ROWS_FOR_A_SCALE)
        least_peak = _LEAST_LOG_PEAK if self._form == "distribution" else _LEAST_PEAK
        if self._is_probability.any():
            widened = spread * np.maximum(least_peak / np.maximum(self._peak, 1e-30), 1)
            scale = np.where(self._is_probability, np.maximum(widened, least_peak / np.sqrt(counts)), scale)
        scale = scale.astype(self._centre.dtype)
        row_scale = np.where(self._is_probability, np.maximum(scale, least_peak), scale)
        return Channels(
            self._form, self._centre, scale, self._fill, (spread / scale) ** 2, row_scale, self._is_probability
        )


def _medians(rows: Array, is_fill: Array | None) -> Array:
    if is_fill is None:
        return np.asarray(np.median(rows, 0))
    ordered = np.sort(np.where(is_fill, np.inf, rows), 0)
    real = np.count_nonzero(~is_fill, 0)
    return np.where(real > 0, ordered[real // 2, np.arange(rows.shape[1])], 0)


def _scales(spread: Array, centre: Array, moving_share: Array, is_uncertain: Array) -> Array:
    """A channel that moves in too few rows to show its scale takes at least that of the others."""
    sizes = spread[spread > 0] if spread.any() else np.abs(centre[centre != 0])
    typical = float(np.quantile(sizes, 0.25)) if len(sizes) else _SCALE_OF_ZEROS
    scale = np.where(is_uncertain, np.maximum(spread, typical * np.sqrt(moving_share)), spread)
    scale = np.where(spread > 0, scale, np.maximum(np.abs(centre), typical))
    return np.asarray(np.maximum(scale, _ROUNDING * np.abs(centre)))


class ValueErrors:
    """The errors of one output's values, by row and by channel."""

    def __init__(self, channels: Channels) -> None:
        self._channels = channels
        self._scaled, self._unscaled = RowErrors(), RowErrors()
        self._errors, self._energies = np.zeros(len(channels.scale)), np.zeros(len(channels.scale))
        self._counts = np.zeros(len(channels.scale))

    def add(self, rows: Rows) -> None:
        expected = _transformed(rows.expected, self._channels.form)
        is_fill = _fills(expected, self._channels.fill)
        values, errors = self._squares(expected, _transformed(rows.actual, self._channels.form), is_fill)
        width, scale = values.shape[1], self._channels.scale
        counted = rows.groups[0] | informative(rows.actual)
        self._errors += (counted.astype(errors.dtype) @ errors).reshape(-1, len(scale)).sum(0)
        self._energies += (rows.groups[0].astype(values.dtype) @ values).reshape(-1, len(scale)).sum(0)
        self._counts += int(rows.groups[0].sum()) * width // len(scale)
        if is_fill is not None:
            self._counts -= is_fill[rows.groups[0]].reshape(-1, len(scale)).sum(0)
        own_scales = (scale / self._channels.row_scale) ** 2
        self._scaled.add(self._by_row(values, errors, own_scales, least_length=1), rows, self._importance(rows))
        # Programs read the rows as they are, too, and there the channels with the largest scales count most.
        self._unscaled.add(self._by_row(values, errors, (scale / scale.max()) ** 2, least_length=0), rows)

    def _importance(self, rows: Rows) -> Array | float:
        """A row whose scores are all low, such as a detector's box around nothing, counts less among the worst."""
        is_score = self._channels.is_probability
        if is_score.all() or not is_score.any():
            return 1
        highest = np.maximum(rows.expected[:, is_score], rows.actual[:, is_score]).max(1)
        return np.asarray(np.nan_to_num(highest / _LEAST_PEAK).clip(_LEAST_IMPORTANCE, 1))

    def _by_row(self, values: Array, errors: Array, weights: Array, least_length: float) -> Array:
        """Each row's squared error over twice its squared length. A short row is judged as if it were longer."""
        width = values.shape[1]
        typical = float(np.mean(self._channels.energy * weights) or np.mean(weights)) * width
        share = max(_SHORTEST_ROW, min(4 / width, 1))  # with few channels, many rows are short by chance
        weights = np.ascontiguousarray(np.broadcast_to(weights, width))
        return np.asarray(errors @ weights / (2 * np.maximum(values @ weights, max(share * typical, least_length))))

    def _squares(self, expected: Array, actual: Array, is_fill: Array | None) -> tuple[Array, Array]:
        """Of each scaled value, and of its error."""
        form, centre, scale = self._channels.form, self._channels.centre, self._channels.scale
        values = _deviations(expected, centre, is_fill, form) / scale
        errors = _deviations(actual, expected, is_fill, form) / scale
        if is_fill is not None:
            errors[is_fill] = _fill_errors(expected[is_fill], actual[is_fill])
        return np.square(values, out=values), np.square(errors.clip(-1e6, 1e6, out=errors), out=errors)

    def _by_channel(self, prior_rows: int) -> Array:
        return np.asarray(self._errors / (2 * np.maximum(self._energies, np.maximum(self._counts + prior_rows, 1))))

    def cosine(self, margin: float) -> float:
        is_moving = self._channels.energy > 0
        pooled = float(self._by_channel(0)[is_moving].mean()) if is_moving.any() else 0.0
        return _similarity(max(pooled, self._scaled.mean(margin), self._unscaled.mean(margin)))

    def worst(self) -> list[Part]:
        by_channel = self._by_channel(_PRIOR_ROWS if len(self._errors) > 1 else 0)
        channel = int(by_channel.argmax())
        return [
            Part("cosine", f"channel {channel}", _similarity(float(by_channel[channel])), _CHANNEL_ALLOWANCE),
            Part("cosine", "the worst rows", _similarity(self._scaled.worst())),
        ]


def _fill_errors(expected: Array, actual: Array) -> Array:
    """A fill is judged by its own size."""
    is_kept = ~np.isfinite(expected) | (np.maximum(expected, actual) <= _MINUS_INFINITY)
    return np.where(is_kept, 0, actual / expected - 1)


def _similarity(error: float) -> float:
    return max(1 - error, -1.0)
