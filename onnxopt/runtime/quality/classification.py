"""An output read as decisions: labels, one choice among classes, or tags that are each on or off."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from onnxopt.runtime.quality.bounds import Part
from onnxopt.runtime.quality.rows import Array, RowErrors, Rows

NEAR_TIE = math.log(3 / 2)
"""Two classes whose logits differ by less than this are tied, and either is a right answer."""
_LEAST_PROBABILITY = 1e-30
_CLEAR_LEAD, _CLEAR_TAG = 1.0, 2.0
"""Logits are scaled up until, on average, the top class leads by the first, and tags are the second away from 0.

Otherwise everything would be a near tie in an output whose logits lie close together.
"""
_LARGEST_LEAD = 4.0  # each gap is capped at this before it is averaged, since masked logits give huge gaps
_FULL_WEIGHT = 5  # a label with this many times the least reliable count weighs as much as the most common one


@dataclass(frozen=True)
class Logits:
    """How to get logits from an output."""

    are_probabilities: bool
    scale: float = 1.0
    """Above 1 where the logits lie so close together that any change of them would look small."""

    def of_choice(self, rows: Array) -> Array:
        """Logits for a softmax, shifted so that the largest of each row is 0."""
        logits = np.log(rows.clip(_LEAST_PROBABILITY)) if self.are_probabilities else rows
        if not np.isfinite(logits.sum()):
            logits = np.nan_to_num(logits)
        return np.asarray((logits - logits.max(1, keepdims=True)) * self.scale)

    def of_tags(self, rows: Array) -> Array:
        if self.are_probabilities:
            rows = np.log(rows.clip(_LEAST_PROBABILITY)) - np.log((1 - rows).clip(_LEAST_PROBABILITY))
        return np.asarray((rows if np.isfinite(rows.sum()) else np.nan_to_num(rows)) * self.scale)


class ChoiceSurvey:
    """Finds how far the original's first choice leads."""

    def __init__(self, are_probabilities: bool) -> None:
        self._plain = Logits(are_probabilities)
        self._leads: list[float] = []

    def add(self, rows: Array) -> None:
        if rows.shape[1] > 1:
            second = np.partition(self._plain.of_choice(rows), -2, 1)[:, -2]
            self._leads.append(float(np.minimum(-second, _LARGEST_LEAD).mean()))

    def result(self) -> Logits:
        return replace(self._plain, scale=_scale_up(self._leads, _CLEAR_LEAD))


class TagSurvey:
    """Finds how far from the threshold the original's tags are, on the side where they are closer."""

    def __init__(self, are_probabilities: bool) -> None:
        self._plain = Logits(are_probabilities)
        self._on: list[float] = []
        self._off: list[float] = []

    def add(self, rows: Array) -> None:
        logits = self._plain.of_tags(rows).clip(-_LARGEST_LEAD, _LARGEST_LEAD)
        for distances, means in ((logits[logits > 0], self._on), (-logits[logits < 0], self._off)):
            if len(distances):
                means.append(float(distances.mean()))

    def result(self) -> Logits:
        return replace(self._plain, scale=max(_scale_up(self._on, _CLEAR_TAG), _scale_up(self._off, _CLEAR_TAG)))


def _scale_up(found: list[float], wanted: float) -> float:
    """The factor, at least 1, that brings the mean of the found gaps up to the wanted one."""
    mean = float(np.mean(found)) if found else 0.0
    return max(wanted / mean, 1.0) if mean > 0 else 1.0


@dataclass(frozen=True)
class Confusion:
    """For each label: how often the original gives it, how often it is lost, and how often it is wrongly given."""

    counts: Array
    lost: Array
    gained: Array

    def _least_reliable_count(self) -> float:
        """How often a label must occur for its own error rate to be more than noise.

        Among more labels and more decisions, some label collects more errors by chance. The formula is a rule of thumb.
        """
        return max(1 + math.log2(len(self.counts)), math.sqrt(self.counts.sum()) / 8)

    def agreement(self, margin: float) -> float:
        """The agreement over all rows or its weighted mean over the labels, whichever is lower.

        It is then lowered by `margin` standard errors.
        """
        total = float(self.counts.sum())
        if not total:
            return 1.0
        weights = np.minimum(self.counts, _FULL_WEIGHT * self._least_reliable_count())
        by_label = np.minimum((self.lost + self.gained) / (2 * np.maximum(self.counts, 1)), 1)
        error = max(float(self.lost.sum()) / total, float(np.average(by_label, weights=weights)))
        return 1 - error - margin * math.sqrt(error * (1 - error) / max(weights.sum() - 1, 1))

    def worst(self) -> tuple[int, float]:
        """The index of the label that agrees least, and its agreement."""
        errors = np.maximum(self.lost, self.gained) / np.maximum(self.counts, self._least_reliable_count())
        index = int(errors.argmax())
        return index, max(1 - float(errors[index]), 0.0)


class LabelErrors:
    """Counts labels of any type that must be equal."""

    def __init__(self) -> None:
        self._counts, self._lost, self._gained = Counter[Any](), Counter[Any](), Counter[Any]()

    def add(self, expected: Array, actual: Array, is_wrong: Array) -> None:
        for counter, labels in (
            (self._counts, expected),
            (self._lost, expected[is_wrong]),
            (self._gained, actual[is_wrong]),
        ):
            names, counts = np.unique(labels, return_counts=True)
            counter.update(dict(zip(names.tolist(), counts.tolist(), strict=True)))

    def _confusion(self) -> tuple[list[Any], Confusion]:
        labels = list(self._counts | self._gained)
        columns = (
            np.array([counter[label] for label in labels]) for counter in (self._counts, self._lost, self._gained)
        )
        return labels, Confusion(*columns)

    def agreement(self, margin: float) -> float:
        return self._confusion()[1].agreement(margin)

    def worst(self, noun: str) -> list[Part]:
        labels, confusion = self._confusion()
        if not labels:
            return []
        index, agreement = confusion.worst()
        return [Part("agreement", f"{noun} {labels[index]!r}", agreement)]


class ChoiceErrors:
    """Each row is one choice, made by a softmax. The overlap is 1 minus the total variation distance."""

    def __init__(self, logits: Logits) -> None:
        self._logits, self._labels, self._overlap = logits, LabelErrors(), RowErrors()

    def add(self, rows: Rows) -> None:
        expected, actual = self._logits.of_choice(rows.expected), self._logits.of_choice(rows.actual)
        right, chosen = expected.argmax(1), actual.argmax(1)
        is_wrong = expected[np.arange(len(chosen)), chosen] < -NEAR_TIE
        is_informative = rows.groups[0]  # padding and repeated rows count only if they are wrong
        counted = is_informative | is_wrong
        self._labels.add(right[counted], chosen[counted], is_wrong[counted])
        difference = _softmax(expected)
        difference -= _softmax(actual)
        self._overlap.add(np.abs(difference, out=difference).sum(1) / 2, rows)

    def means(self, margin: float) -> dict[str, float]:
        return {"agreement": self._labels.agreement(margin), "overlap": 1 - self._overlap.mean(margin)}

    def worst(self) -> list[Part]:
        return [*self._labels.worst("class"), Part("overlap", "the worst rows", 1 - self._overlap.worst())]


def _softmax(logits: Array) -> Array:
    """In place, of rows whose greatest is 0."""
    np.exp(logits, out=logits)
    logits /= logits.sum(1, keepdims=True)
    return logits


class TagErrors:
    """Each element is a tag, which is on if its sigmoid is over a half."""

    def __init__(self, logits: Logits, width: int) -> None:
        self._logits, self._overlap = logits, RowErrors()
        self._rows = 0
        self._on, self._turned_off, self._turned_on = (np.zeros(width) for _ in range(3))

    def add(self, rows: Rows) -> None:
        expected, actual = self._logits.of_tags(rows.expected), self._logits.of_tags(rows.actual)
        width = len(self._on)
        self._rows += expected.size // width
        self._on += np.count_nonzero((expected > 0).reshape(-1, width), 0)
        self._turned_off += np.count_nonzero(((expected > NEAR_TIE) & (actual <= 0)).reshape(-1, width), 0)
        self._turned_on += np.count_nonzero(((expected < -NEAR_TIE) & (actual > 0)).reshape(-1, width), 0)
        difference = np.tanh(expected / 2) - np.tanh(actual / 2)  # twice that of the sigmoids
        self._overlap.add(np.abs(difference, out=difference).mean(1) / 2, rows)

    def _confusion(self) -> Confusion:
        """Each tag has two labels, on and off."""
        return Confusion(
            np.concatenate([self._on, self._rows - self._on]),
            np.concatenate([self._turned_off, self._turned_on]),
            np.concatenate([self._turned_on, self._turned_off]),
        )

    def means(self, margin: float) -> dict[str, float]:
        return {"agreement": self._confusion().agreement(margin), "overlap": 1 - self._overlap.mean(margin)}

    def worst(self) -> list[Part]:
        index, agreement = self._confusion().worst()
        return [
            Part("agreement", f"tag {index % len(self._on)}", agreement),
            Part("overlap", "the worst rows", 1 - self._overlap.worst()),
        ]
