"""TensorRT's part in verification: what it built before, it must build after, with the same outputs.

A fault counts against a result only if the original is free of it. So the original is built only once a fault is found.
"""

from __future__ import annotations

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from onnxopt.data import shapes_of
from onnxopt.data.generator import HANG_SECONDS, InputGenerator
from onnxopt.errors import BackendUnavailableError, InputError
from onnxopt.optimizer.verification import EngineCheck, MismatchError
from onnxopt.runtime.comparison import Tolerance, coarsest, compare_outputs, widened
from onnxopt.runtime.isolation import Child, Progress
from onnxopt.runtime.recording import Recording
from onnxopt.runtime.runner import Feed, Outputs, RunError
from onnxopt.runtime.settings import EngineOptions, Settings
from onnxopt.targets.tensorrt.runtime.builder import Shapes
from onnxopt.targets.tensorrt.runtime.edition import Edition, find_edition
from onnxopt.targets.tensorrt.runtime.engines import build_engine
from onnxopt.targets.tensorrt.runtime.loading import EngineFile
from onnxopt.targets.tensorrt.runtime.options import Profile, Span
from onnxopt.targets.tensorrt.runtime.profiles import Ranges, covering
from onnxopt.targets.tensorrt.runtime.profiles import widened as with_ranges
from onnxopt.targets.tensorrt.runtime.runner import engine_on_gpu


@dataclass
class _Findings:
    """How far a model got in TensorRT, and what is wrong with each output that it gives wrongly."""

    refusal: str = ""
    built: bool = False
    ran: bool = False
    wrong: dict[str, str] = field(default_factory=dict)

    def regression_from(self, before: _Findings) -> str | None:
        if (before.built and not self.built) or (before.ran and not self.ran):
            return self.refusal
        if before.built and before.ran == self.ran:
            return next((problem for name, problem in self.wrong.items() if name not in before.wrong), None)
        return None


class _Scope(NamedTuple):
    """What one engine is built for: some of the recording's feeds, and perhaps the ranges that the user gave."""

    feeds: tuple[int, ...]
    has_ranges: bool


class EngineVerifier:
    def __init__(
        self, edition: Edition, original: Path, generator: InputGenerator, ranges: Ranges, progress: Progress | None
    ) -> None:
        self._ranges = ranges
        self._edition, self._original, self._generator, self._progress = edition, original, generator, progress
        effort = None if edition.rtx else 0  # classic TensorRT would time its kernels for minutes
        self._options = EngineOptions(tf32=False, optimization_level=effort, timeout_s=HANG_SECONDS)
        self._before: dict[tuple[_Scope, Tolerance | None], _Findings] = {}

    @staticmethod
    def if_installed(
        original: Path, generator: InputGenerator, ranges: Ranges, progress: Progress | None
    ) -> EngineVerifier | None:
        try:
            return EngineVerifier(find_edition(), original, generator, ranges, progress)
        except BackendUnavailableError:
            return None

    def check(self, model: Path, recording: Recording, tolerance: Tolerance | None) -> EngineCheck:
        """Build for the range of all the feeds, or else for only the sizes that the user gave.

        With a tolerance and a GPU it runs the engine too. Raises MismatchError if the original does better, even if
        that is only on the first feed.
        """
        recording = replace(recording, cases=[case for case in recording.cases if not case.is_untied])
        has_ranges = any(self._ranges.sizes)
        given = (index for index, case in enumerate(recording.cases) if not index or not case.generated)
        everything = _Scope(tuple(range(len(recording.cases))), has_ranges)
        asked, first = _Scope(tuple(given), has_ranges), _Scope((0,), False)
        for scope in dict.fromkeys((everything, asked)):
            found = self._no_worse(model, recording, scope, tolerance)
            if found.built:
                break
        if not found.built and asked != first:
            self._no_worse(model, recording, first, tolerance)
        feeds = len(scope.feeds) if found.built else 0
        return EngineCheck(str(self._edition), found.built, found.ran, feeds, found.refusal, (*found.wrong.values(),))

    def _no_worse(self, model: Path, recording: Recording, scope: _Scope, tolerance: Tolerance | None) -> _Findings:
        after = self._examine(model, recording, scope, tolerance)
        if after.refusal or after.wrong:
            if (scope, tolerance) not in self._before:
                self._before[scope, tolerance] = self._examine(self._original, recording, scope, tolerance)
            if regression := after.regression_from(self._before[scope, tolerance]):
                raise MismatchError(regression)
        return after

    def _profile(self, feeds: Sequence[Feed], has_ranges: bool) -> Profile:
        profile = covering(self._generator.with_corners(feeds))
        if not has_ranges:
            return profile
        asked = with_ranges(profile, self._generator, self._ranges)
        return Profile(_spanning(profile.shapes, asked.shapes), _spanning(profile.values, asked.values))

    def _examine(self, model: Path, recording: Recording, scope: _Scope, tolerance: Tolerance | None) -> _Findings:
        cases = [recording.cases[index] for index in scope.feeds]
        found, feeds = _Findings(), [case.feed for case in cases]
        expected = list(map(recording.repeatable, cases))
        shapes = list(map(shapes_of, feeds))
        with tempfile.TemporaryDirectory(prefix="onnxopt-") as scratch:
            file = Path(scratch, "engine") if tolerance and not self._edition.obstacle() else None
            try:
                profile = self._profile(feeds, scope.has_ranges)
                engine = build_engine(model, [profile], self._options, file, self._progress, examples=shapes)
                found.built = True
                for wanted, inferred in zip(expected, engine.output_shapes, strict=True):
                    found.wrong |= wrong_shapes(wanted, inferred)
                if file and tolerance:
                    with Child("TensorRT", timeout=HANG_SECONDS) as child:
                        actual = child.call(_run, file, self._options, feeds)
                    found.ran = True
                    found.wrong = dict(_wrong_values(expected, actual, tolerance)) | found.wrong
            except (RunError, InputError, BackendUnavailableError) as error:
                found.refusal = str(error)
        return found


def _spanning(first: Mapping[str, Span], second: Mapping[str, Span]) -> dict[str, Span]:
    """The least spans that cover both, tuned as the first are."""
    spans = {}
    for name, span in first.items():
        least = tuple(map(min, span.min, second[name].min))
        greatest = tuple(map(max, span.max, second[name].max))
        spans[name] = Span(least, span.opt, greatest)
    return spans


def _run(engine: Path, options: EngineOptions, feeds: Sequence[Feed]) -> list[Outputs]:
    with engine_on_gpu(EngineFile(engine), Settings(engine=options, cuda_graph=False)) as runner:
        return [runner.run(feed) for feed in feeds]


def wrong_shapes(expected: Outputs, inferred: Shapes | None) -> Iterator[tuple[str, str]]:
    for name, value in expected.items():
        if inferred is None:
            yield name, "TensorRT finds that its shapes do not fit together"
        elif (shape := inferred.get(name)) is not None and isinstance(value, np.ndarray):
            sizes = zip(shape, value.shape, strict=False)
            if len(shape) != value.ndim or any(size not in (wanted, -1) for size, wanted in sizes):
                yield name, f"TensorRT gives the output {name!r} the shape {list(shape)} for {list(value.shape)}"


def _wrong_values(
    expected: Sequence[Outputs], actual: Sequence[Outputs], tolerance: Tolerance
) -> Iterator[tuple[str, str]]:
    on_gpu = replace(tolerance, precision=coarsest(tolerance.precision, "tf32"))
    for wanted, got in zip(expected, actual, strict=True):
        for difference in compare_outputs(wanted, widened(got, wanted), on_gpu):
            if not difference.agrees:
                yield difference.output, f"the output {difference.output!r} differs in TensorRT: {difference.problem}"
