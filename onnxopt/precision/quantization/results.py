"""What quantizing did."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from onnxopt.precision.validation import Kept, Unmeasured
from onnxopt.runtime.quality import Bounds, Quality


@dataclass(frozen=True, kw_only=True)
class Quantization:
    precision: str
    """What was asked for."""
    abandoned: str = ""
    """Why nothing was quantized, if so. The model is then what it would be without the request."""
    forms: Mapping[str, int] = field(default_factory=dict)
    """How many products, convolutions and tables have each form."""
    wide: Sequence[Kept] = ()
    """The others."""
    missed_by_fastest: Sequence[str] = ()
    """The bounds that the fastest forms would miss, which are those to loosen for more speed."""
    outputs: Sequence[Quality] = ()
    """On the samples that were held back."""
    unmeasured: Sequence[Unmeasured] = ()
    bounds: Bounds | None = None
    """None where `max_error` stands in for them."""
    max_error: float | None = None
    calibration_feeds: int = 0
    held_back_feeds: int = 0
    speedup: float | None = None
    """Measured against the target's own fp32 result. None where nothing is timed."""
    size: float | None = None
    """The bytes of the weights, as a share of the input's."""
    contrib_operators: Sequence[str] = ()
    """Those of the domain com.microsoft that it added, which only ONNX Runtime has."""
    warnings: Sequence[str] = field(default=(), repr=False)

    def given_up(self, reason: str) -> Quantization:
        return replace(self, abandoned=reason, forms={}, outputs=(), contrib_operators=())
