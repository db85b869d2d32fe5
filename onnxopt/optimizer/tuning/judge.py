"""Which of two models the real runtimes prefer, for tuning."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from onnxopt.commands.backends import TENSORRT, Backend, Prepared, Staging, backend_named
from onnxopt.data.generator import InputGenerator
from onnxopt.errors import BackendUnavailableError, InputError
from onnxopt.optimizer.tuning.search import Change, Judge
from onnxopt.precision.half.copies import Converter
from onnxopt.runtime.contest import guarded_contest
from onnxopt.runtime.gpu import driver
from onnxopt.runtime.runner import Feed, RunError
from onnxopt.runtime.settings import Settings
from onnxopt.runtime.timing import speedup
from onnxopt.session import Session, Workspace
from onnxopt.targets.tensorrt.build import BuildResult
from onnxopt.targets.tensorrt.runtime.edition import find_edition
from onnxopt.targets.tensorrt.runtime.profiles import covering

_SECONDS = 2.0
_MARGIN = 1.02  # a smaller change in time or in traffic is no reason to choose


@dataclass
class RuntimeJudge:
    """A model is better if some measure is better and none is worse. What fails for both models is no measure."""

    workspace: Workspace
    feed: Feed
    settings: Settings
    backends: list[Backend]
    runs_engines: bool = True
    _prepared: dict[tuple[Path, Backend], Prepared] = field(default_factory=dict)

    def __call__(self, best: Path, other: Path) -> Change:
        change, signs = Change("same"), []
        for backend in list(self.backends):
            old, new = (self._prepare(model, backend) for model in (best, other))
            if not (old.loader or old.build):
                self.do_without(backend, str(old.problem))
                continue
            if old.build and new.build:
                kernels = _saved(old.build.kernels, new.build.kernels)
                traffic = _saved(old.build.activation_bytes, new.build.activation_bytes)
                change = replace(change, kernels=kernels, activation_bytes=traffic)
            if race := self._race(backend, old, new):
                sign, ratio = race
                change = replace(change, speedup=change.speedup or ratio)
                signs.append(sign)
            elif old.build and new.build:
                signs += _structure_signs(old.build, new.build)
        return replace(change, verdict="worse" if -1 in signs else "better" if 1 in signs else "same")

    def do_without(self, backend: Backend, cause: str) -> None:
        self.backends.remove(backend)
        if not self.backends:
            raise BackendUnavailableError(cause)
        self.workspace.warnings.append(f"Tuned for {self.backends[0].library} alone: {cause}")

    def do_without_running_engines(self, cause: str) -> None:
        self.runs_engines = False
        if isinstance(driver.find_gpu(), driver.Gpu):
            self.workspace.warnings.append(f"Tuned by TensorRT's kernels and not by their time: {cause}")

    def _prepare(self, model: Path, backend: Backend) -> Prepared:
        if (model, backend) not in self._prepared:
            folder = self.workspace.new_folder() if self.runs_engines else None
            self._prepared[model, backend] = backend.prepare(
                model, Staging(self.settings, covering([self.feed]), folder)
            )
        return self._prepared[model, backend]

    def _race(self, backend: Backend, old: Prepared, new: Prepared) -> tuple[int, float | None] | None:
        """Whether the new model is faster, and by how much. None if timing cannot tell."""
        if not (old.loader and new.loader):
            return None
        with backend.child() as child:
            first, second = guarded_contest(child, [old.loader, new.loader], self.feed, backend.schedule(_SECONDS))
        if first.problem and second.problem and backend is TENSORRT:
            self.do_without_running_engines(first.problem)
        if bool(first.latency) != bool(second.latency):
            return 1 if second.latency else -1, None
        if not (first.latency and second.latency and first.paired):
            return None
        gain = speedup(first.latency, second.latency)
        return _sign(gain.ratio) if gain.measurable else 0, gain.ratio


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


def make_judge(session: Session, generator: InputGenerator, names: Sequence[str], converter: Converter) -> Judge:
    """It measures both models in the precision that the result will have."""
    try:
        recording = session.record(session.file, replace(generator, vary=False, typical=True))
    except RunError as error:
        raise InputError(
            f"Tuning must run the model, but cannot: {error}\nGive real --inputs, or sizes with --shape."
        ) from error
    backends = list(map(backend_named, names))
    feed = converter.feed_for(converter.copy_of(session.file), recording.cases[0].feed)
    judge = RuntimeJudge(session, feed, Settings(custom_op_libs=session.feeding.libraries), backends)
    for backend in list(backends):
        if obstacle := backend.obstacle():
            if backend is TENSORRT and _can_build():
                judge.do_without_running_engines(obstacle)
            else:
                judge.do_without(backend, obstacle)
    return lambda best, other: judge(converter.copy_of(best), converter.copy_of(other))


def _can_build() -> bool:
    try:
        find_edition()
    except BackendUnavailableError:
        return False
    return True
