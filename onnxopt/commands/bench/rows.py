"""Times the models on one backend at one size."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from onnxopt.commands.bench.results import BenchRow, Layer
from onnxopt.data import Feed
from onnxopt.errors import OnnxoptError
from onnxopt.runtime.backend import Backend, Prepared, Workload
from onnxopt.runtime.comparison import Precision, Tolerance, coarsest, compare_outputs, widened
from onnxopt.runtime.reference import Reference
from onnxopt.runtime.timing import Loader, Schedule, Timing, layer_times, speedup, time_in_child
from onnxopt.session import Workspace
from onnxopt.targets.tensorrt.backend import BACKEND as TENSORRT
from onnxopt.targets.tensorrt.runtime.loading import EngineFile

_MAX_LAYERS = 15


class Subject(NamedTuple):
    """A model, a chain or an engine to time."""

    label: str
    model: Path | EngineFile
    precision: Precision


class Setup(NamedTuple):
    backend: Backend
    problem: str | None
    """Why it cannot run anything here."""
    schedule: Schedule


@dataclass
class RowMaker:
    workspace: Workspace
    tolerance: Tolerance
    """Its precision is that of the model which gave the expected outputs."""
    lists_layers: bool

    def rows(
        self, subjects: Sequence[Subject], setup: Setup, reference: Reference, workload: Workload
    ) -> list[BenchRow]:
        sample = workload.samples[0]
        prepared = [self._prepare(subject, setup, workload) for subject in subjects]
        timings = self._time(prepared, setup, sample)
        baseline = timings[0]
        rows: list[BenchRow] = []
        for subject, ready, timing in zip(subjects, prepared, timings, strict=True):
            row = self._row(subject, setup.backend, reference, ready, timing)
            if rows and baseline.paired and baseline.latency and timing.paired and timing.latency:
                row = replace(row, speedup=speedup(baseline.latency, timing.latency))
            if self.lists_layers and timing.latency and ready.loader:
                row = replace(row, layers=self._layers(row, setup.backend, ready.loader, sample))
            rows.append(replace(row, baseline=not rows))
        return rows

    def _prepare(self, subject: Subject, setup: Setup, workload: Workload) -> Prepared:
        if isinstance(subject.model, EngineFile):
            return TENSORRT.saved(subject.model, workload.settings)
        try:
            return setup.backend.prepare(
                subject.model, workload, None if setup.problem else self.workspace.new_folder()
            )
        except OnnxoptError as error:
            return Prepared(problem=str(error))

    def _time(self, prepared: Sequence[Prepared], setup: Setup, sample: Feed) -> list[Timing]:
        if setup.problem:
            return [Timing(ready.problem or setup.problem) for ready in prepared]
        loaders = [ready.loader for ready in prepared if ready.loader]
        with setup.backend.child() as child:
            timed = iter(time_in_child(child, loaders, sample, setup.schedule, self.workspace.progress))
        return [next(timed) if ready.loader else Timing(ready.problem) for ready in prepared]

    def _row(
        self, subject: Subject, backend: Backend, reference: Reference, ready: Prepared, timing: Timing
    ) -> BenchRow:
        (case,) = reference.cases
        differences = []
        if timing.outputs:
            expected = reference.deterministic_outputs(case)
            actual = widened(timing.outputs, expected) if backend is TENSORRT else timing.outputs
            rounding = coarsest(self.tolerance.precision, subject.precision, backend.rounding)
            differences = compare_outputs(expected, actual, replace(self.tolerance, precision=rounding))
        remarks = [*ready.warnings, *timing.notes]
        remarks += (f"the output {d.output!r} differs: {d.problem}." for d in differences if not d.agrees)
        self.workspace.warnings += (f"{subject.label} on {backend.name}: {remark}" for remark in remarks)
        return BenchRow(
            model=subject.label,
            backend=backend.name,
            sizes=case.sizes,
            problem=timing.problem,
            latency=timing.latency,
            load_seconds=timing.load_seconds + (ready.build_seconds or 0) if timing.latency else ready.build_seconds,
            outputs=tuple(differences),
            kernels=ready.kernels,
            kernel_kinds=ready.kernel_kinds,
            cuda_graph=timing.captured,
        )

    def _layers(self, row: BenchRow, backend: Backend, loader: Loader, feed: Feed) -> tuple[Layer, ...]:
        try:
            with backend.child(profiling=True) as child:
                times = child.call(layer_times, loader, feed)
        except OnnxoptError as error:
            self.workspace.warnings.append(f"{row.model} on {row.backend}: its layers were not timed: {error}")
            return ()
        return tuple(Layer(layer.name, layer.operator, 1e3 * layer.seconds) for layer in times[:_MAX_LAYERS])
