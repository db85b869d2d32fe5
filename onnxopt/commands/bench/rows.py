"""Times the contenders on one backend at one size."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from onnxopt.commands.backends import TENSORRT, Backend, Prepared, Staging
from onnxopt.commands.bench.results import BenchRow, Layer
from onnxopt.errors import OnnxoptError
from onnxopt.runtime.comparison import Precision, Tolerance, coarsest, compare_outputs, widened
from onnxopt.runtime.contest import Entry, Loader, guarded_contest, layer_times
from onnxopt.runtime.recording import Case
from onnxopt.runtime.runner import Feed
from onnxopt.runtime.settings import Settings
from onnxopt.runtime.timing import Schedule, speedup
from onnxopt.session import Workspace
from onnxopt.targets.tensorrt.runtime.loading import EngineFile
from onnxopt.targets.tensorrt.runtime.options import Profile

_MAX_LAYERS = 15


class Contender(NamedTuple):
    label: str
    model: Path | EngineFile
    precision: Precision


class Venue(NamedTuple):
    backend: Backend
    problem: str | None
    """Why it cannot run anything here."""
    schedule: Schedule


@dataclass
class Timekeeper:
    workspace: Workspace
    settings: Settings
    tolerance: Tolerance
    """Its precision is that of the model which gave the expected outputs."""
    lists_layers: bool

    def rows(self, contenders: Sequence[Contender], venue: Venue, case: Case, profile: Profile) -> list[BenchRow]:
        prepared = [self._prepare(contender, venue, profile) for contender in contenders]
        entries = self._time(prepared, venue, case.feed)
        rows: list[BenchRow] = []
        for contender, ready, entry in zip(contenders, prepared, entries, strict=True):
            row = self._row(contender, venue.backend, case, ready, entry)
            if rows and entries[0].paired and entries[0].latency and entry.paired and entry.latency:
                row = replace(row, speedup=speedup(entries[0].latency, entry.latency))
            if self.lists_layers and entry.latency and ready.loader:
                row = replace(row, layers=self._layers(row, venue.backend, ready.loader, case.feed))
            rows.append(replace(row, baseline=not rows))
        return rows

    def _prepare(self, contender: Contender, venue: Venue, profile: Profile) -> Prepared:
        if isinstance(contender.model, EngineFile):
            return TENSORRT.saved(contender.model, self.settings)
        folder = None if venue.problem else self.workspace.new_folder()
        staging = Staging(self.settings, profile, folder, self.workspace.progress)
        try:
            return venue.backend.prepare(contender.model, staging)
        except OnnxoptError as error:
            return Prepared(problem=str(error))

    def _time(self, prepared: Sequence[Prepared], venue: Venue, feed: Feed) -> list[Entry]:
        if venue.problem:
            return [Entry(ready.problem or venue.problem) for ready in prepared]
        loaders = [ready.loader for ready in prepared if ready.loader]
        with venue.backend.child() as child:
            timed = iter(guarded_contest(child, loaders, feed, venue.schedule, self.workspace.progress))
        return [next(timed) if ready.loader else Entry(ready.problem) for ready in prepared]

    def _row(self, contender: Contender, backend: Backend, case: Case, ready: Prepared, entry: Entry) -> BenchRow:
        rounding = coarsest(self.tolerance.precision, contender.precision, backend.rounding)
        outputs = widened(entry.outputs, case.outputs) if entry.outputs and backend is TENSORRT else entry.outputs
        differences = (
            compare_outputs(case.outputs, outputs, replace(self.tolerance, precision=rounding)) if outputs else []
        )
        remarks = [*(ready.build.warnings if ready.build else ()), *entry.notes]
        remarks += (f"the output {d.output!r} differs: {d.problem}." for d in differences if not d.agrees)
        self.workspace.warnings += (f"{contender.label} on {backend.name}: {remark}" for remark in remarks)
        build_seconds = ready.build.seconds if ready.build else None
        return BenchRow(
            model=contender.label,
            backend=backend.name,
            sizes=case.sizes,
            problem=entry.problem,
            latency=entry.latency,
            load_seconds=entry.load_seconds + (build_seconds or 0) if entry.latency else build_seconds,
            outputs=tuple(differences),
            kernels=ready.kernels,
            kernel_kinds=Counter(kernel.kind for kernel in ready.build.layers) if ready.build else {},
            cuda_graph=entry.captured,
        )

    def _layers(self, row: BenchRow, backend: Backend, loader: Loader, feed: Feed) -> tuple[Layer, ...]:
        try:
            with backend.child(profiling=True) as child:
                times = child.call(layer_times, loader, feed)
        except OnnxoptError as error:
            self.workspace.warnings.append(f"{row.model} on {row.backend}: its layers were not timed: {error}")
            return ()
        return tuple(Layer(layer.name, layer.operator, 1e3 * layer.seconds) for layer in times[:_MAX_LAYERS])
