"""A model's answers on some samples, and the two questions to ask of another model.

Is it equal within a tolerance? That is asked of exact rewrites. Is its quality within a bound? That is asked of lower
precisions. The methods that run a model are for a child process, and hold one sample at a time.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple, TypeAlias

from onnxopt.data import Feed
from onnxopt.data.dataset import Dataset, Entry, Sample, Stored
from onnxopt.layout.output_facts import OutputFacts
from onnxopt.runtime import quality
from onnxopt.runtime.chain import open_runner
from onnxopt.runtime.comparison import Difference, Tolerance, compare, compare_outputs, worst
from onnxopt.runtime.isolation import notify, progress_bar
from onnxopt.runtime.ort import OrtRunner
from onnxopt.runtime.quality import Metric, Quality
from onnxopt.runtime.runner import Outputs, Runner

Differences: TypeAlias = dict[Path, dict[str, Difference]]
"""For each case, by the path of its sample, and then by output."""


@dataclass(frozen=True)
class Case:
    """A sample and the model's answer."""

    sample: Stored
    answer: Stored
    sizes: dict[str, int] = field(default_factory=dict)
    generated: bool = False
    is_untied: bool = False
    """Whether we made axes of one name differ. TensorRT and ONNX Runtime's own rewrites take them to be equal."""

    @property
    def feed(self) -> Sample:
        return self.sample.read()

    @property
    def outputs(self) -> Outputs:
        return self.answer.read()


@dataclass(frozen=True)
class Trial:
    """A model or a chain to run on the reference's samples, and how."""

    model: Path
    title: str
    """For the progress display."""
    optimize: bool = False
    """Whether ONNX Runtime applies its own rewrites."""
    literal_pairs: bool = False
    """Whether quantizers and dequantizers run as plain operators, as they must to stand in for TensorRT's."""
    names: tuple[Mapping[str, str], Mapping[str, str]] | None = None
    """This model's names for the reference's inputs and outputs, if they differ."""


class Findings(NamedTuple):
    differences: Differences
    qualities: list[Quality]


@dataclass(frozen=True)
class Reference:
    cases: Sequence[Case]
    libraries: Sequence[Path] = ()
    random: Sequence[str] = ()
    """The outputs that differed between two runs on one sample."""
    branches_not_run: Sequence[str] = ()
    refused: Mapping[Stored, str] = field(default_factory=dict)
    """A warning for each given sample that the model refuses, while it accepts another."""
    typical: Case | None = None
    """A case of realistic size to time, if the others were generated small."""

    def tied(self) -> Reference:
        """Only the cases in which axes of one name have one size."""
        return replace(self, cases=[case for case in self.cases if not case.is_untied])

    def for_compilers(self) -> Reference:
        """The cases that a compiled model must accept. The one to time comes first."""
        return replace(self, cases=[*filter(None, [self.typical]), *self.tied().cases], typical=None)

    def asked_for(self) -> Reference:
        """Only the first case and the user's own samples."""
        return replace(self, cases=[case for at, case in enumerate(self.cases) if not at or not case.generated])

    def samples(self) -> Dataset:
        return Dataset(tuple(Entry(case.sample) for case in self.cases))

    def repeatable(self, case: Case) -> Outputs:
        return {name: value for name, value in case.outputs.items() if name not in self.random}

    def open(self, trial: Trial) -> Runner:
        load = functools.partial(
            OrtRunner, optimize=trial.optimize, custom_op_libs=self.libraries, literal_pairs=trial.literal_pairs
        )
        return open_runner(trial.model, load)

    def runs(self, runner: Runner, trial: Trial) -> Iterator[tuple[Case, Feed, Outputs]]:
        for done, case in enumerate(self.cases):
            notify(f"{trial.title} {progress_bar(done / len(self.cases))}")
            feed = case.feed
            if trial.names is None:
                yield case, feed, runner.run(feed)
            else:
                inputs, outputs = trial.names
                results = runner.run({inputs[name]: value for name, value in feed.items() if name in inputs})
                yield case, feed, {ours: results[theirs] for ours, theirs in outputs.items()}

    def judge(
        self, trial: Trial, tolerance: Tolerance | None, metrics: Mapping[str, Metric] = {}, margin: float = 0
    ) -> Findings:
        """The differences, if there is a tolerance, and the quality of each output that has a metric."""
        differences: Differences = {}

        def compared(runner: Runner) -> Iterator[tuple[Feed, Outputs, Outputs]]:
            for case, feed, actual in self.runs(runner, trial):
                expected = case.outputs
                if tolerance:
                    differences[case.sample.path] = self._differences(expected, actual, tolerance)
                yield feed, expected, actual

        with self.open(trial) as runner:
            return Findings(differences, quality.measure(metrics, compared(runner), margin))

    def qualities_with(
        self, trial: Trial, metrics: Mapping[str, Metric], extras: Sequence[Feed]
    ) -> list[list[Quality]]:
        """For each setting of some further inputs that the trial's model has."""
        found = []
        with self.open(trial) as runner:
            for done, extra in enumerate(extras):
                notify(f"{trial.title} {progress_bar(done / len(extras))}")
                runs = ((case.feed, case.outputs, runner.run({**case.feed, **extra})) for case in self.cases)
                found.append(quality.measure(metrics, runs))
        return found

    def _differences(self, expected: Outputs, actual: Outputs, tolerance: Tolerance) -> dict[str, Difference]:
        """A random output is listed only if it is missing, or has another type or rank."""
        repeatable = {name: value for name, value in expected.items() if name not in self.random}
        found = {each.output: each for each in compare_outputs(repeatable, actual, tolerance)}
        for name in self.random:
            if _type_and_rank(actual.get(name)) != _type_and_rank(expected[name]):
                found[name] = Difference(name, agrees=False, problem="it is missing, or has another type or rank")
        return found

    def differences_from(self, other: Reference) -> Differences:
        """Of another model's answers on the same samples, or on some of them."""
        own = {case.sample.path: case for case in self.cases}
        return {
            case.sample.path: self._differences(own[case.sample.path].outputs, case.outputs, Tolerance())
            for case in other.cases
        }

    def answered_by(self, trial: Trial, folder: Path) -> Reference:
        """The same samples with another model's answers."""
        with self.open(trial) as runner:
            cases = [replace(case, answer=Stored.write(got, folder)) for case, _, got in self.runs(runner, trial)]
        return replace(self, cases=cases)

    def metrics(
        self, facts: Mapping[str, OutputFacts], kinds: Mapping[str, str], is_centred: bool = True
    ) -> dict[str, Metric]:
        """How to judge the quality of each output that is neither random, empty nor ignored."""
        return quality.survey(lambda: map(self.repeatable, self.cases), facts, kinds, is_centred=is_centred)

    def faint_outputs(self) -> list[str]:
        """Those that are empty or all but zero on every sample."""
        faint = list(self.cases[0].outputs)
        for case in self.cases:
            outputs = case.outputs if faint else {}
            faint = [name for name in faint if not compare(name, outputs[name], outputs[name]).conclusive]
        return faint


def worst_by_output(*tables: Differences) -> list[Difference]:
    columns: dict[str, list[Difference]] = {}
    for table in tables:
        for row in table.values():
            for name, difference in row.items():
                columns.setdefault(name, []).append(difference)
    return [worst(column) for column in columns.values()]


def _type_and_rank(value: object) -> object:
    return type(value), getattr(value, "dtype", None), getattr(value, "ndim", None)
