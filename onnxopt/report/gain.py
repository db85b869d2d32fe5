"""What is known of a result's speed: measured, or only estimated."""

from __future__ import annotations

from onnxopt.optimizer.measuring.results import Gain
from onnxopt.report.text import plain

_LEAST_ESTIMATE = 1.01


def lines(gain: Gain) -> list[str]:
    said = _measured(gain) if gain.measured else _estimated(gain)
    if gain.blocks_timed:
        said.append(
            f"Doubtful spellings were timed on {gain.blocks_timed} of its blocks, "
            f"which overruled the estimate in {gain.overruled} of its rewrites."
        )
    if gain.withheld:
        said.append(f"Left out, because it measured worse than the input with them: {', '.join(gain.withheld)}.")
    return said


def _measured(gain: Gain) -> list[str]:
    sizes = "".join(f" {plain(name)}={size}" for name, size in gain.sizes.items())
    how = f"Measured{' earlier' if gain.remembered else ''}"
    where = f"{plain(gain.machine)}{', at' if sizes else ''}{sizes}"
    if gain.speedup is None:
        return [
            f"{how} in {where}: {gain.kernels_before} kernels before and {gain.kernels_after} after. "
            f"Fused attention: {gain.fused_attention_before} before and {gain.fused_attention_after} after."
        ]
    times = f"{gain.before_ms:.3g} ms before and {gain.after_ms:.3g} ms after, {gain.speedup:.2f}×"
    level = [f"There is nothing to gain that can be measured. {_where_time_goes(gain)}"] if gain.time_shares else []
    return [f"{how} on one core of {where}: {times}.", *level]


def _estimated(gain: Gain) -> list[str]:
    said = [f"Not measured: {plain(gain.why_not_measured)}."] if gain.why_not_measured else []
    if gain.speedup is None:
        return said or ["The gain is not measured. 'onnxopt bench' does that."]
    if gain.speedup < _LEAST_ESTIMATE:
        return [*said, "By the estimate there is nothing to gain in ONNX Runtime."]
    return [*said, f"Estimated: {gain.speedup:.2f}× in ONNX Runtime on one core. 'onnxopt bench' measures it."]


def _where_time_goes(gain: Gain) -> str:
    shares = (f"{plain(op)} {share:.0%}" for op, share in gain.time_shares.items() if share >= 0.01)
    return f"The time goes to {', '.join(shares)}."
