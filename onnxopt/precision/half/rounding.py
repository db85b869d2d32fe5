"""What rounding to 16 bits does to each output of a model, and which outputs cannot tell."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from onnxopt.graph.output_facts import OutputFacts
from onnxopt.runtime import quality
from onnxopt.runtime.comparison import compare
from onnxopt.runtime.quality import Quality
from onnxopt.runtime.recording import Recording
from onnxopt.runtime.runner import Outputs

IGNORED = "--kind leaves it out"
RANDOM = "it differs from run to run"
_SILENT = "it is empty, all but zero or not finite on these inputs"


@dataclass(frozen=True)
class Measured(Quality):
    """One output against its fp32 self."""

    changed: int | None = None
    """For integers and booleans, how many elements differ on the sample where that share is greatest."""
    elements: int | None = None
    """For integers and booleans, how many elements that sample has."""


@dataclass(frozen=True)
class Unmeasured:
    output: str
    reason: str


class Measurement(NamedTuple):
    measured: Sequence[Measured]
    unmeasured: Sequence[Unmeasured]


class Reference:
    """The outputs of a model in fp32, and how to judge each."""

    def __init__(self, recording: Recording, facts: Mapping[str, OutputFacts], kinds: Mapping[str, str]) -> None:
        self.cases, self._kinds, self._random = recording.cases, kinds, recording.unstable
        answers = [recording.repeatable(case) for case in self.cases]
        is_real = not all(case.generated for case in self.cases)
        metrics = quality.survey(lambda: answers, facts, kinds, is_centred=is_real)
        self.metrics = {name: replace(metric, has_cosine=bool(metric.readings)) for name, metric in metrics.items()}

    def measure(self, runs: Sequence[Outputs]) -> Measurement:
        """Judge the outputs of a converted model, with one run for each sample."""
        pairs = list(zip(self.cases, runs, strict=True))
        found = quality.measure(self.metrics, ((case.feed, case.outputs, run) for case, run in pairs))
        measured = [
            _with_changes(each, [(case.outputs[each.output], run[each.output]) for case, run in pairs])
            for each in found
            if each.error or not self._is_silent(each.output)
        ]
        names = {each.output for each in measured}
        unmeasured = [Unmeasured(name, self._why_not(name)) for name in self.cases[0].outputs if name not in names]
        return Measurement(measured, unmeasured)

    def _is_silent(self, name: str) -> bool:
        return not any(compare(name, case.outputs[name], case.outputs[name]).conclusive for case in self.cases)

    def _why_not(self, name: str) -> str:
        if self._kinds.get(name) == "ignore":
            return IGNORED
        return RANDOM if name in self._random else _SILENT


def _with_changes(found: Quality, pairs: Sequence[tuple[Any, Any]]) -> Measured:
    if not all(isinstance(expected, np.ndarray) and expected.dtype.kind in "iub" for expected, _ in pairs):
        return Measured(**vars(found))
    most = max((_count_changes(expected, actual) for expected, actual in pairs), key=_Changes.rank)
    return Measured(**vars(found), changed=most.changed, elements=most.elements)


class _Changes(NamedTuple):
    changed: int
    elements: int

    def rank(self) -> tuple[float, int]:
        """A greater share is worse, and among equal shares more elements say more."""
        return self.changed / max(self.elements, 1), self.elements


def _count_changes(expected: Any, actual: Any) -> _Changes:
    elements = max(expected.size, actual.size)
    is_comparable = expected.shape == actual.shape
    return _Changes(int(np.count_nonzero(expected != actual)) if is_comparable else elements, elements)
