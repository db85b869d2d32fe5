"""What an optimization did."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onnxopt.analysis.summary import Summary
from onnxopt.optimizer.measuring.results import Gain
from onnxopt.optimizer.recovery import DroppedPass
from onnxopt.optimizer.tuning.search import Tuning
from onnxopt.optimizer.verification import Verification
from onnxopt.precision.half.conversion import Conversion
from onnxopt.precision.quantization.results import Quantization

if TYPE_CHECKING:
    from onnxopt.optimizer.explanation import Explanation


@dataclass(frozen=True)
class PassReport:
    name: str
    rewrites: int
    estimated_cpu_ms: float = 0.0
    """The time that the cost model expects it to save in ONNX Runtime. It is no measurement."""
    moved_bytes: int = 0
    """By how much it lowered what shuffles copy."""


@dataclass(frozen=True, kw_only=True)
class OptimizeResult:
    input: Path | None
    output: Path | None
    target: str
    processor: str
    before: Summary
    after: Summary
    passes: tuple[PassReport, ...]
    dropped: tuple[DroppedPass, ...]
    explanation: Explanation | None
    tuning: Tuning | None
    gain: Gain
    verification: Verification
    """Of the passes, which are exact. What a lower precision then costs is in the next two."""
    precision: Conversion | None
    quantization: Quantization | None = None
    warnings: tuple[str, ...]
    seconds: float
    _convert: Callable[[], Any] = field(repr=False, compare=False)

    @property
    def verified(self) -> bool:
        return not self.verification.reason

    @property
    def strict_failures(self) -> tuple[str, ...]:
        """Why --strict fails: what was asked for, and was left out or could not be confirmed."""
        failures = []
        verification, conversion = self.verification, self.precision
        if verification.reason:
            failures.append("the result is not verified")
        if self.dropped:
            failures.append("a rewrite was left out")
        if verification.blockers or (verification.tensorrt and not verification.tensorrt.built):
            failures.append("TensorRT does not build the result")
        elif verification.tensorrt and verification.tensorrt.refusal:
            failures.append("the engine does not run")
        if conversion and conversion.converted and not conversion.outputs:
            failures.append(f"the error in {conversion.precision} was not measured")
        return tuple(failures)

    @functools.cached_property
    def model(self) -> Any:
        """The optimized model, in the form in which the original came; a ModelProto for a path."""
        return self._convert()
