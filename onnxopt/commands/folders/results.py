"""What a command did with each of several models."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

from onnxopt.optimizer.results import MetricCheck, OptimizeResult

R = TypeVar("R")
NO_SAMPLES = "It has no samples."
OUTSIDE_METRIC = "The metric falls too far in a lower precision."


@dataclass(frozen=True, kw_only=True)
class ModelResult(Generic[R]):
    name: str
    """Its path within the folder."""
    result: R | None = None
    """What the command gives for a single model. It is None if that failed."""
    problem: str = ""
    """Why there is no result, or why the result is not what was asked for."""
    calls: int | None = None
    """How often the application ran it. It is None without a recording."""
    recorded_seconds: float | None = None
    """How long those calls took."""

    @property
    def failed(self) -> bool:
        """Having no samples is no failure."""
        return self.problem not in ("", NO_SAMPLES, OUTSIDE_METRIC)


@dataclass(frozen=True, kw_only=True)
class FolderResult(Generic[R]):
    input: Path
    output: Path | None = None
    """The folder that was written, or the one that was compared with the input."""
    models: Sequence[ModelResult[R]]
    speedup: float | None = None
    """Of all the models together, weighted by their recorded calls. It is None where that is not known."""
    warnings: Sequence[str] = ()
    seconds: float


@dataclass(frozen=True, kw_only=True)
class OptimizedFolder(FolderResult[OptimizeResult]):
    """A model with no result was copied unchanged."""

    target: str
    precision: str
    bytes_before: int
    bytes_after: int
    """Of all the files."""
    metric: MetricCheck | None = None

    @property
    def strict_failures(self) -> tuple[str, ...]:
        """Why --strict fails."""
        found = [f"{model.name} could not be optimized as asked" for model in self.models if model.failed]
        for model in self.models:
            found += [f"in {model.name} {failure}" for failure in model.result.strict_failures] if model.result else []
        return tuple(found)


class Timed(NamedTuple):
    """What is known of one call of a model."""

    before_ms: float | None = None
    speedup: float | None = None


def overall_speedup(models: Sequence[ModelResult[R]], timed: Callable[[R | None], Timed]) -> float | None:
    """Each model counts by its recorded calls, at the time that was measured here or else at the recorded time.

    It is None if the speedup of a model that took any time is unknown.
    """
    used = [model for model in models if model.calls]
    calls = [timed(model.result) for model in used]
    measured = [(model.calls or 0) * (call.before_ms or 0) for model, call in zip(used, calls, strict=True)]
    times = measured if all(measured) else [model.recorded_seconds or 0 for model in used]
    before = after = 0.0
    for time, (_, speedup) in zip(times, calls, strict=True):
        if not time:
            continue
        if speedup is None:
            return None
        before += time
        after += time / speedup
    return before / after if after else None


def merged_warnings(by_model: Mapping[str, Sequence[str]]) -> list[str]:
    """Each warning once, after the names of the models that it is about."""
    names: dict[str, list[str]] = {}
    for name, warnings in by_model.items():
        for warning in dict.fromkeys(warnings):
            names.setdefault(warning, []).append(name)
    return [f"{', '.join(some)}: {warning}" for warning, some in names.items()]
