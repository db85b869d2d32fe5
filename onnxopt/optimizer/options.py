"""What an optimization is asked to do, in a few groups. The model's interface and feeds are the session's."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from onnxopt.pipeline import Plan
from onnxopt.precision.request import Request
from onnxopt.runtime.comparison import Tolerance


@dataclass(frozen=True)
class Verifying:
    enabled: bool = True
    recover: bool = True
    """Whether a wrong result is made again without the rewrite at fault, rather than being an error."""
    tolerance: Tolerance = field(default_factory=Tolerance)


@dataclass(frozen=True)
class Tuner:
    enabled: bool = False
    budget: float = 300.0
    choices: Path | None = None
    """Where tuning saves its choices. Without tuning, they are read from there."""

    @property
    def saves_to(self) -> Path | None:
        return self.choices if self.enabled else None


@dataclass(frozen=True, kw_only=True)
class Optimization:
    plan: Plan
    plugins: Sequence[str | Callable[[Any], Any]] = ()
    opset: int | None = None
    precision: Request = field(default_factory=Request)
    tuner: Tuner = field(default_factory=Tuner)
    measures: bool = False
    """Whether a target that can measure on this machine does so, and keeps what wins."""
    verifying: Verifying = field(default_factory=Verifying)
    explain: bool | str = False
    """True to list every rewrite, or the name of the node, output or pass whose story to tell."""
