"""Which of two models the real runtimes prefer, for tuning."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from onnxopt.errors import BackendUnavailableError, InputError
from onnxopt.runtime.contest import contest
from onnxopt.runtime.isolation import Child, Progress
from onnxopt.runtime.recording import Recipe, ort_child, record
from onnxopt.runtime.runner import Feed, RunError
from onnxopt.runtime.tensorrt.edition import find_edition
from onnxopt.runtime.timing import speedup
from onnxopt.workflows.backends import Prepared, Settings, prepare, unavailability
from onnxopt.workflows.build import BuildResult
from onnxopt.workflows.tune import Change

_SECONDS = 1.0
_MARGIN = 1.02  # a smaller change in time or in traffic is no reason to choose


@dataclass
class RuntimeJudge:
    """A model is better if some measure is better and none is worse."""

    child: Child
    scratch: Path
    feed: Feed
    settings: Settings
    backends: list[str]
    runs_engines: bool
    _prepared: dict[tuple[Path, str], Prepared] = field(default_factory=dict)

    def __call__(self, best: Path, other: Path) -> Change:
        change, signs = Change("same"), []
        for backend in self.backends:
            pair = [self._prepare(model, backend) for model in (best, other)]
            if (old := pair[0].build) and (new := pair[1].build):
                kernels, traffic = _saved(old.kernels, new.kernels), _saved(old.activation_bytes, new.activation_bytes)
                change = replace(change, kernels=kernels, activation_bytes=traffic)
                if not (old.built and new.built and self.runs_engines):
                    signs += _structure_signs(old, new)
                    continue
            sign, ratio = self._race(pair)
            change = replace(change, speedup=change.speedup or ratio)
            signs.append(sign)
        return replace(change, verdict="worse" if -1 in signs else "better" if 1 in signs else "same")

    def _prepare(self, model: Path, backend: str) -> Prepared:
        if (model, backend) not in self._prepared:
            engine = self.scratch / f"{len(self._prepared)}.engine" if self.runs_engines else None
            self._prepared[model, backend] = prepare(model, backend, self.feed, self.settings, engine)
        return self._prepared[model, backend]

    def _race(self, pair: list[Prepared]) -> tuple[int, float | None]:
        """A difference counts only if it shows again in fresh sessions, loaded in the other order."""
        ratios = []
        for order in (1, -1):
            loaders = [ready.loader for ready in pair[::order]]
            try:
                old, new = (entry.latency for entry in self.child.call(contest, loaders, self.feed, _SECONDS)[::order])
            except RunError:
                return -1, None
            if not old or not new:
                return bool(new) - bool(old), None
            gain = speedup(old, new)
            ratios.append(gain.ratio)
            if not gain.measurable or not _sign(gain.ratio) or _sign(gain.ratio) != _sign(ratios[0]):
                return 0, math.prod(ratios) ** (1 / len(ratios))
        return _sign(ratios[0]), math.sqrt(math.prod(ratios))


def _sign(ratio: float) -> int:
    return (ratio > _MARGIN) - (ratio < 1 / _MARGIN)


def _saved(before: int | None, after: int | None) -> int | None:
    return None if before is None or after is None else before - after


def _structure_signs(old: BuildResult, new: BuildResult) -> list[int]:
    if not (old.built and new.built):
        return [new.built - old.built]
    kernels, attention = _saved(old.kernels, new.kernels) or 0, _saved(old.fused_attention, new.fused_attention) or 0
    traffic = old.activation_bytes / new.activation_bytes if old.activation_bytes and new.activation_bytes else 1
    return [(kernels > 0) - (kernels < 0), -(attention > 0), _sign(traffic)]


@contextlib.contextmanager
def open_judge(
    scratch: Path, original: Path, recipe: Recipe, target: str, warnings: list[str], progress: Progress | None
) -> Iterator[RuntimeJudge]:
    backends = [backend for backend in ("ort-cpu", "tensorrt") if target in (backend, "portable")]
    try:
        if "tensorrt" in backends:
            find_edition()
    except BackendUnavailableError as error:
        if target == "tensorrt":
            raise
        backends.remove("tensorrt")
        warnings.append(f"Tuned for ONNX Runtime alone: {error}")
    with ort_child() as child:
        try:
            recording = child.call(record, original, replace(recipe, vary=False, typical=True), progress=progress)
        except RunError as error:
            raise InputError(f"Tuning must run the model, but cannot: {error}") from error
        runs_engines = "tensorrt" in backends and not unavailability("tensorrt", child)
        settings = Settings(custom_op_libs=tuple(recipe.custom_op_libs))
        yield RuntimeJudge(child, scratch, recording.cases[0].feed, settings, backends, runs_engines)
