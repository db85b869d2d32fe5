"""What a check finds."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from onnxopt.analysis.summary import Summary
from onnxopt.optimizer.results import PassReport
from onnxopt.precision.quantization.results import Quantization
from onnxopt.runtime.comparison import Difference
from onnxopt.runtime.timing import Latency, Speedup


@dataclass(frozen=True)
class Failure:
    kind: Literal["output", "interface", "build", "quality", "figure", "budget", "golden", "error"]
    message: str


@dataclass(frozen=True)
class Figure:
    name: str
    golden: int | None
    now: int | None
    verdict: Literal["same", "better", "worse", "not comparable"]


@dataclass(frozen=True)
class Timing:
    """Both models in ONNX Runtime on one thread, in interleaved rounds."""

    original: Latency
    optimized: Latency
    ratio: Speedup
    """The optimized model's time over the original's, with its 95% confidence interval."""
    budget: float


@dataclass(kw_only=True)
class ModelCheck:
    """A check that ends early leaves the later fields empty."""

    name: str
    path: Path
    golden: Path
    recorded: bool = False
    failures: list[Failure] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    before: Summary | None = None
    after: Summary | None = None
    passes: Sequence[PassReport] = ()
    outputs: Sequence[Difference] = ()
    """Against the golden. Of a model that is to be quantized, those of the original."""
    quantization: Quantization | None = None
    figures: Sequence[Figure] = ()
    kernels: Mapping[str, int] = field(default_factory=dict)
    """How many of each kind TensorRT's engine has."""
    timing: Timing | None = None
    seconds: float = 0.0

    @property
    def passed(self) -> bool:
        return not self.failures


@dataclass(frozen=True)
class CheckResult:
    config: Path
    models: Sequence[ModelCheck]

    @property
    def passed(self) -> bool:
        return all(model.passed for model in self.models)
