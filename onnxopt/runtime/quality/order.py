"""An output with one score to a row, read as a ranking."""

from __future__ import annotations

import numpy as np

from onnxopt.runtime.quality.bounds import Part
from onnxopt.runtime.quality.rows import Array, Rows

_MOST_SCORES = 128  # of one sample, and of the samples that give one each
_NEAR_TIE = 0.1  # of the scores' standard deviation


class OrderErrors:
    """Counts the pairs of scores that swap places. Samples with a single score each are ranked against each other."""

    def __init__(self, least_gap: float) -> None:
        """Scores that are closer than `least_gap` are tied, however close all the others are."""
        self._least_gap = least_gap
        self._within_samples: list[float] = []
        self._singles: list[tuple[float, float]] = []

    def add(self, rows: Rows) -> None:
        kept = np.flatnonzero(rows.groups[0] & np.isfinite(rows.expected[:, 0]))
        kept = kept[np.linspace(0, len(kept) - 1, min(len(kept), _MOST_SCORES)).astype(int)]
        expected, actual = rows.expected[kept, 0], rows.actual[kept, 0]
        if len(kept) > 1:
            self._within_samples.append(self._swapped_share(expected, actual))
        elif len(kept) == 1 and len(self._singles) < _MOST_SCORES:
            self._singles.append((float(expected[0]), float(actual[0])))

    def _swapped_share(self, expected: Array, actual: Array) -> float:
        lower, upper = np.quantile(expected, [0.25, 0.75])
        near_tie = max(_NEAR_TIE * (upper - lower) / 1.35, self._least_gap)  # the quartiles ignore masked scores
        leads = expected[:, None] - expected > near_tie
        swapped = np.count_nonzero(leads & (actual[:, None] <= actual))
        return swapped / (len(expected) * (len(expected) - 1) / 2)

    def means(self, margin: float) -> dict[str, float]:
        shares = [float(np.mean(self._within_samples))] if self._within_samples else []
        if len(self._singles) > 1:
            shares.append(self._swapped_share(*np.transpose(self._singles)))
        return {"agreement": 1 - max(shares)} if shares else {}

    def worst(self) -> list[Part]:
        return []
