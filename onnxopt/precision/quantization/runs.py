"""The runs that quantizing needs, as functions for a child process to call. Each holds one feed at a time."""

from __future__ import annotations

import pickle
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from onnxopt.data.generator import InputGenerator
from onnxopt.graph.output_facts import OutputFacts
from onnxopt.precision.expose import Exposed
from onnxopt.precision.quantization.samples import read
from onnxopt.precision.quantization.statistics import Collector, Statistics, Window
from onnxopt.runtime import quality
from onnxopt.runtime.comparison import Tolerance, compare_outputs
from onnxopt.runtime.isolation import notify, progress_bar
from onnxopt.runtime.ort import OrtRunner
from onnxopt.runtime.quality import Metric, Quality
from onnxopt.runtime.recording import SampleError, run_sample
from onnxopt.runtime.runner import Feed, Outputs


class Watch(NamedTuple):
    """A probe, as an output of the model."""

    output: Exposed
    axis: int
    window: Window | None


@dataclass(frozen=True)
class Exam:
    """Feeds, whose right answers lie beside them."""

    feeds: Sequence[Path]
    libraries: Sequence[Path]
    metrics: Mapping[str, Metric]
    random: Sequence[str] = ()
    """The outputs that differ from run to run."""
    margin: float = 0
    """In standard errors."""
    is_simulated: bool = False
    """Whether the runtime only stands in for another, and may take the quickest way to the same numbers."""


def _answer(feed: Path) -> Path:
    return feed.with_suffix(".answer")


def _with_progress(title: str, feeds: Sequence[Path]) -> Iterator[Path]:
    for done, feed in enumerate(feeds):
        notify(f"{title} {progress_bar(done / len(feeds))} feed {done + 1} of {len(feeds)}")
        yield feed


def refusals(model: Path, generator: InputGenerator, feeds: Sequence[Path]) -> dict[Path, str]:
    """Why the model refuses each feed that it does."""
    causes = {}
    with OrtRunner(model, optimize=False, custom_op_libs=generator.custom_op_libs) as runner:
        for file in _with_progress("Trying the samples", feeds):
            try:
                run_sample(runner, generator, read(file))
            except SampleError as error:
                causes[file] = str(error)
    return causes


def set_exam(model: Path, exam: Exam, facts: Mapping[str, OutputFacts], kinds: Mapping[str, str]) -> Exam:
    """Record the model's answers, and find how to read each output."""
    with OrtRunner(model, custom_op_libs=exam.libraries) as runner:
        first = read(exam.feeds[0])
        again = compare_outputs(runner.run(first), runner.run(first), Tolerance())
        random = [difference.output for difference in again if not difference.agrees]
        for feed in _with_progress("Recording the answers", exam.feeds):
            _answer(feed).write_bytes(pickle.dumps(runner.run(read(feed))))

    def answers() -> Iterator[Outputs]:
        return (read(_answer(feed)) for feed in _with_progress("Finding the outputs' scales", exam.feeds))

    metrics = quality.survey(answers, facts, {**kinds, **dict.fromkeys(random, "ignore")})
    return replace(exam, metrics=metrics, random=random)


def calibrate(
    model: Path, feeds: Sequence[Path], watches: Sequence[Watch], libraries: Sequence[Path], folder: Path
) -> list[Statistics]:
    collectors = [Collector(w.axis, w.window, len(feeds), folder / str(index)) for index, w in enumerate(watches)]
    with OrtRunner(model, custom_op_libs=libraries) as runner:
        for feed in _with_progress("Calibrating", feeds):
            outputs = runner.run(read(feed))
            for watch, collector in zip(watches, collectors, strict=True):
                collector.add(*watch.output.read(outputs))
            del outputs
    return [collector.result() for collector in collectors]


def _grade(runner: OrtRunner, exam: Exam, title: str, more: Feed) -> list[Quality]:
    def runs() -> Iterator[tuple[Feed, Outputs, Outputs]]:
        for feed in exam.feeds:
            notify(title)
            sample = read(feed)
            yield sample, read(_answer(feed)), runner.run({**sample, **more})

    return quality.measure(exam.metrics, runs(), exam.margin)


def grade(model: Path, exam: Exam, title: str) -> list[Quality]:
    with OrtRunner(model, custom_op_libs=exam.libraries, literal_pairs=exam.is_simulated) as runner:
        return _grade(runner, exam, title, {})


def grade_switched(model: Path, exam: Exam, switch: str, positions: int) -> list[list[Quality]]:
    """For each position of the model's further input."""
    with OrtRunner(model, custom_op_libs=exam.libraries, literal_pairs=exam.is_simulated) as runner:
        return [
            _grade(runner, exam, f"Measuring each site's error {progress_bar(at / positions)}", {switch: np.array(at)})
            for at in range(positions)
        ]
