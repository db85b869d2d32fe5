"""What is known of a result's speed, and how it is known."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from onnxopt.graph import Model
from onnxopt.pipeline import Outcome
from onnxopt.symbolic import is_resolved

_LISTED = 4  # operators


@dataclass(frozen=True, kw_only=True)
class Gain:
    """The result against the input. A figure that the target does not have is None."""

    measured: bool = False
    """Otherwise the figures are the cost model's estimates."""
    why_not_measured: str = ""
    """For a target that measures."""
    speedup: float | None = None
    """In ONNX Runtime on one core."""
    before_ms: float | None = None
    after_ms: float | None = None
    kernels_before: int | None = None
    kernels_after: int | None = None
    fused_attention_before: int | None = None
    fused_attention_after: int | None = None
    machine: str = ""
    """The processor, or TensorRT's edition, that it was measured with."""
    sizes: Mapping[str, int] = field(default_factory=dict)
    blocks_timed: int = 0
    """How many kinds of block were timed with and without a doubtful rewrite."""
    overruled: int = 0
    """For how many rewrites that reversed the estimate."""
    withheld: tuple[str, ...] = ()
    """The passes that were left out, because the result measured worse than the input with them."""
    remembered: bool = False
    """Whether all this is from an earlier run."""
    time_shares: Mapping[str, float] = field(default_factory=dict)
    """The operators that take most of the time in the runtime's profile, where no gain could be measured."""


def estimated_ns(model: Model, outcome: Outcome) -> float | None:
    """The cost model's time for the whole model. None where that rests on sizes that only a run can tell."""
    shapes = (value.type.shape for node in model.graph.walk() for value in node.outputs if value.uses)
    if all(shape is not None and all(map(is_resolved, shape)) for shape in shapes):
        return outcome.cpu_ns.total()
    return None


def estimated(model: Model, outcome: Outcome, why_not_measured: str = "") -> Gain:
    """It leaves out what clean-up saves, most of which the runtime would do itself."""
    after = estimated_ns(model, outcome)
    saved = sum(gain.cpu_ns for gain in outcome.gains.values())
    speedup = (after + saved) / after if after else None
    return Gain(why_not_measured=why_not_measured, speedup=speedup)


def largest_shares(times: Mapping[str, float]) -> dict[str, float]:
    total = sum(times.values())
    largest = Counter(times).most_common(_LISTED)
    return {op.rpartition("::")[2]: time / total for op, time in largest if time > 0}
