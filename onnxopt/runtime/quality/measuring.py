"""Holds a model's outputs against the original's, one sample at a time."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from onnxopt.data import Feed
from onnxopt.runtime.comparison import compare
from onnxopt.runtime.quality.bounds import MEASURES, Part, Quality
from onnxopt.runtime.quality.classification import ChoiceErrors, LabelErrors, TagErrors
from onnxopt.runtime.quality.metrics import Metric, Reading
from onnxopt.runtime.quality.order import OrderErrors
from onnxopt.runtime.quality.rows import Array, Rows, as_tensor, row_groups, table
from onnxopt.runtime.quality.values import ValueErrors
from onnxopt.runtime.runner import Outputs

_TIE = 1e-2  # of a ranking's scale


def measure(
    metrics: Mapping[str, Metric], runs: Iterable[tuple[Feed, Outputs, Outputs]], margin: float = 0
) -> list[Quality]:
    """From each sample with the original's and the other model's outputs. Each mean loses `margin` standard errors."""
    tallies = {name: _Tally(name, metric) for name, metric in metrics.items()}
    with np.errstate(all="ignore"):
        for sample, expected, actual in runs:
            for name, tally in tallies.items():
                tally.add(sample, expected[name], actual.get(name))
        return [tally.result(margin) for tally in tallies.values()]


class _ReadingErrors:
    def __init__(self, reading: Reading) -> None:
        self._axis, channels = reading.axis, reading.channels
        self.values = ValueErrors(channels)
        self.decisions: list[ChoiceErrors | TagErrors | OrderErrors] = []
        if reading.choice:
            self.decisions.append(ChoiceErrors(reading.choice))
        if reading.tags:
            self.decisions.append(TagErrors(reading.tags, len(channels.scale)))
        if reading.is_ranking:
            self.decisions.append(OrderErrors(_TIE * float(channels.scale[0])))
        self.rows = 0

    def add(self, sample: Feed, expected: Array, actual: Array) -> None:
        wanted = table(expected, self._axis)
        rows = Rows(wanted, table(actual, self._axis), row_groups(wanted, expected.shape, self._axis, sample))
        self.rows += len(wanted)
        self.values.add(rows)
        for each in self.decisions:
            each.add(rows)


class _Tally:
    def __init__(self, name: str, metric: Metric) -> None:
        self._name, self._metric = name, metric
        self._readings = [_ReadingErrors(reading) for reading in metric.readings]
        self._labels = LabelErrors()
        self._label_count, self._error = 0, 0.0
        self._changes: list[tuple[int, int]] = []
        self._is_broken = False
        """Whether a sample gave another shape, or NaN or infinity in other places."""

    def add(self, sample: Feed, expected_value: Any, actual_value: Any) -> None:
        error = compare(self._name, expected_value, actual_value).max_rel
        self._error = max(self._error, error)
        expected, actual = as_tensor(expected_value), as_tensor(actual_value)
        if expected is None or actual is None or expected.shape != actual.shape:
            self._is_broken |= math.isinf(error)
        elif self._metric.kind == "labels":
            self._label_count += expected.size
            is_wrong = (expected != actual).ravel()
            self._labels.add(expected.ravel(), actual.ravel(), is_wrong)
            self._changes.append((int(is_wrong.sum()), is_wrong.size))
        elif math.isinf(error):
            self._is_broken = True
        else:
            for reading in self._readings:
                reading.add(sample, expected, actual)

    def result(self, margin: float) -> Quality:
        means: list[tuple[str, float]] = []
        worst: list[Part] = []
        if self._metric.kind == "labels":
            means.append(("agreement", self._labels.agreement(margin)))
            worst += self._labels.worst("label")
        for reading in self._readings:
            if self._metric.has_cosine:
                means.append(("cosine", reading.values.cosine(margin)))
            worst += reading.values.worst()
            for each in reading.decisions:
                means += each.means(margin).items()
                worst += each.worst()
        if self._metric.kind == "features":  # read as logits, large values make a lottery of any one row's choice
            worst = [part for part in worst if part.measure != "overlap"]
        if self._is_broken:
            means = [(name, 0.0) for name in MEASURES if self._metric.takes(name)]
        lowest = dict(sorted(means, key=lambda mean: -mean[1]))
        lowest_parts = {part.measure: part for part in sorted(worst, key=Part.as_mean_error)}
        rows = self._readings[-1].rows if self._readings else self._label_count
        parts = [lowest_parts[name] for name in MEASURES if name in lowest_parts]
        cosine, agreement, overlap = map(lowest.get, MEASURES)
        found = Quality(self._name, self._metric.kind, rows, self._error, cosine, agreement, overlap, parts)
        if not self._changes:
            return found
        changed, elements = max(self._changes, key=lambda counts: (counts[0] / counts[1], counts[1]))
        return replace(found, changed=changed, elements=elements)
