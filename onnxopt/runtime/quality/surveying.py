"""Decides how to read each output, from the graph, the original's values and what the user says.

The original's outputs are read twice, one sample at a time. The first reading finds their shapes and keeps some rows,
and the second finds the scale of each channel.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Mapping

import numpy as np

from onnxopt.errors import InputError
from onnxopt.layout.output_facts import OutputFacts
from onnxopt.runtime.quality.classification import ChoiceSurvey, Logits, TagSurvey
from onnxopt.runtime.quality.metrics import Metric, Reading
from onnxopt.runtime.quality.rows import Array, as_tensor, informative, is_float, table
from onnxopt.runtime.quality.values import ChannelSurvey, Form
from onnxopt.runtime.runner import Outputs

_NAMES_OF_LOGITS = re.compile(r"logit|log_?prob", re.IGNORECASE)
_KEPT_ELEMENTS, _FEWEST_KEPT_ROWS = 1 << 17, 32
_FEW_CHANNELS = 16


def survey(
    answers: Callable[[], Iterable[Outputs]],
    facts: Mapping[str, OutputFacts],
    kinds: Mapping[str, str],
    *,
    is_centred: bool = True,
) -> dict[str, Metric]:
    """For each output that has elements, and is not to be ignored. `answers` gives the original's on each sample.

    Generated inputs may all give nearly the same answer. `is_centred=False` then judges it by its size, not its spread.
    """

    def tensors() -> Iterator[tuple[str, Array]]:
        for answer in answers():
            for name, value in answer.items():
                if kinds.get(name) != "ignore" and (tensor := as_tensor(value)) is not None:
                    yield name, tensor

    outputs: dict[str, _Output] = {}
    with np.errstate(all="ignore"):
        for name, tensor in tensors():
            if name not in outputs:
                outputs[name] = _Output(name, facts.get(name, OutputFacts()), kinds.get(name), tensor)
            outputs[name].add(tensor)
        readings = {name: output.readings(is_centred) for name, output in outputs.items()}
        for name, tensor in tensors():
            for reading in readings[name]:
                reading.add(tensor)
        return {name: _metric(found) for name, found in readings.items()}


class _Axis:
    """What the rows are like if the channels lie along one axis, and an even sample of those rows."""

    def __init__(self, axis: int | None) -> None:
        self.axis = axis
        self.widths: set[int] = set()
        self.rows = 0
        self.sums_to_one = self.is_from_zero_to_one = True
        self._kept: list[Array] = []
        self._step = 1

    def add(self, tensor: Array) -> None:
        rows = table(tensor, self.axis)
        rows = rows[informative(rows)]
        self.widths.add(rows.shape[1])
        self.is_from_zero_to_one = self.is_from_zero_to_one and not (np.any(rows < 0) or np.any(rows > 1))
        if self.sums_to_one and self.is_from_zero_to_one:
            sums = rows.sum(1)
            is_padding = ~(sums > 0)
            self.sums_to_one = bool(np.all(is_padding | (np.abs(sums - 1) < 1e-2)))
        self._kept.append(rows[-self.rows % self._step :: self._step].copy())
        self.rows += len(rows)
        while sum(map(len, self._kept)) > 3 * max(_KEPT_ELEMENTS // rows.shape[1], _FEWEST_KEPT_ROWS):
            # A step of three does not fall in with the powers of two that sizes tend to be.
            self._kept, self._step = [self.some_rows()[::3]], 3 * self._step

    @property
    def is_distribution(self) -> bool:
        return self.sums_to_one and self.is_from_zero_to_one and max(self.widths) > 1 and bool(self.some_rows().any())

    def some_rows(self) -> Array:
        """They have one column if their widths vary."""
        width = min(self.widths) if len(self.widths) == 1 else 1
        return np.concatenate([rows.reshape(-1, width) for rows in self._kept])


class _Output:
    def __init__(self, name: str, facts: OutputFacts, kind: str | None, first: Array) -> None:
        if kind in ("scores", "tags", "features") and not is_float(first):
            raise InputError(f"The output {name!r} has no rows of floats to take as {kind}. Choose another kind.")
        self._name, self._facts, self._kind = name, facts, kind
        is_labels = kind == "labels" or not is_float(first)
        self._axes = [] if is_labels else [_Axis(axis) for axis in _possible_axes(first.shape, facts)]

    def add(self, tensor: Array) -> None:
        for axis in self._axes:
            axis.add(tensor)

    def readings(self, is_centred: bool) -> list[_ReadingSurvey]:
        axes = [
            each for each in self._axes if each.axis in (None, -1, self._facts.channel_axis) or len(each.widths) == 1
        ]
        if self._kind in (None, "scores"):
            axes = [each for each in axes if each.is_distribution] or axes
        if self._kind == "scores":
            axes = [each for each in axes if max(each.widths) > 1]
            if not axes:
                raise InputError(
                    f"The output {self._name!r} has no rows of floats to take as scores. Choose another kind."
                )
        return [_ReadingSurvey(each, self._kind_along(each), self._kind, self._facts, is_centred) for each in axes]

    def _kind_along(self, axis: _Axis) -> str:
        is_named_logits = bool(_NAMES_OF_LOGITS.search(self._name)) and not self._facts.has_probabilities
        if not self._kind and is_named_logits:
            return "scores" if max(axis.widths) > 1 else "score"
        return self._kind or ("scores" if axis.is_distribution else "features")


def _possible_axes(shape: tuple[int, ...], facts: OutputFacts) -> list[int | None]:
    """Where the channels may lie. None stands for one channel, so that each element is a row."""
    if facts.channel_axis is not None and not facts.has_one_channel and -facts.channel_axis <= len(shape):
        return [facts.channel_axis]
    if len(shape) < 2:
        return [None, -1] if shape and shape[0] > 1 and not facts.has_one_channel else [None]
    usual = dict.fromkeys([-1, 1 - len(shape)])
    axes = [axis for axis in usual if shape[axis] > 1]
    if facts.has_one_channel:  # the scores of a text's tokens are a choice among those
        return [None, *(axis for axis in axes if len(shape) == 2 or shape[axis] <= _FEW_CHANNELS)]
    return [None, *axes] if shape[-1] == 1 or (len(shape) > 3 and shape[1] == 1) else [*axes]


class _ReadingSurvey:
    def __init__(self, axis: _Axis, kind: str, given_kind: str | None, facts: OutputFacts, is_centred: bool) -> None:
        self._axis, self.kind = axis, "features" if kind == "score" else kind
        is_named = kind in ("scores", "score")
        is_distribution = kind == "scores" and axis.is_distribution
        may_be_logits = not is_distribution and (is_named or (facts.may_be_logits and not given_kind))
        form: Form = "distribution" if is_distribution else "logits" if kind == "scores" else "plain"
        self._channels = ChannelSurvey(
            axis.some_rows(), form, has_probabilities=facts.has_probabilities, is_centred=is_centred
        )
        self._choice = ChoiceSurvey(is_distribution) if kind == "scores" else None
        self._may_be_choice = may_be_logits and max(axis.widths) > 1
        are_tag_probabilities = axis.is_from_zero_to_one and (facts.has_probabilities or kind == "tags")
        are_tags = kind == "tags" or (
            not given_kind and not is_distribution and (may_be_logits or are_tag_probabilities)
        )
        self._tags = TagSurvey(are_tag_probabilities) if are_tags else None

    def add(self, tensor: Array) -> None:
        rows = table(tensor, self._axis.axis)
        rows = rows[informative(rows)]
        self._channels.add(rows)
        if self._choice:
            self._choice.add(rows)
        if self._tags:
            self._tags.add(rows)

    def result(self) -> Reading:
        choice = self._choice.result() if self._choice else Logits(False) if self._may_be_choice else None
        tags = self._tags.result() if self._tags else None
        is_ranking = self._axis.widths == {1} and self._axis.rows > 1
        return Reading(self._axis.axis, self._channels.result(), choice, tags, is_ranking)


def _metric(surveys: list[_ReadingSurvey]) -> Metric:
    if not surveys:
        return Metric("labels")
    kinds = [each.kind for each in surveys]
    return Metric(kinds[-1], [each.result() for each in surveys], has_cosine="features" in kinds)
