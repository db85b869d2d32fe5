"""What `optimize` did, for a terminal."""

from __future__ import annotations

from onnxopt.optimizer import OptimizeResult
from onnxopt.optimizer.tuning.search import Change, Tuning
from onnxopt.report import gain, precision, quantization, verdict
from onnxopt.report.text import byte_size, plain, table

_MAX_OPERATORS = 15


def render(result: OptimizeResult) -> str:
    parts = []
    if result.explanation:
        from onnxopt.report import explanation

        parts.append(explanation.render(result.explanation))
    parts.append(_before_and_after(result))
    if result.passes:
        parts.append(table(["Pass", "Rewrites"], [(p.name, f"{p.rewrites:,}") for p in result.passes]))
    if result.tuning:
        parts.append(_tuning(result, result.tuning))
    if result.precision:
        parts.append(precision.render(result.precision))
    if result.quantization:
        parts.append(quantization.render(result.quantization))
    saved = f"Saved {plain(result.output)} for the target {result.target} in {result.seconds:.1f} s."
    return "\n\n".join([*parts, "\n".join([*gain.lines(result.gain), *verdict_lines(result), saved])])


def verdict_lines(result: OptimizeResult) -> list[str]:
    subject = "result"
    if result.quantization and not result.quantization.abandoned:
        subject = "result before quantizing"
    elif result.precision:
        subject = f"result before converting to {result.precision.precision}"
    return verdict.lines(result.verification, subject)


def _before_and_after(result: OptimizeResult) -> str:
    before, after = result.before, result.after
    counts = {
        op: (before.operators.get(op, 0), after.operators.get(op, 0)) for op in before.operators | after.operators
    }
    changed = sorted(
        (op for op, (a, b) in counts.items() if a != b), key=lambda op: -abs(counts[op][0] - counts[op][1])
    )
    rows = [
        _counts("Nodes", before.nodes, after.nodes),
        *(_counts(f"  {op}", *counts[op]) for op in changed[:_MAX_OPERATORS]),
        *[(f"  and {len(changed) - _MAX_OPERATORS} more",)] * (len(changed) > _MAX_OPERATORS),
        _counts("Shuffles", before.shuffles, after.shuffles),
        ("Weights", byte_size(before.weight_bytes), byte_size(after.weight_bytes), ""),
    ]
    return table(["", "Before", "After", "Change"], rows)


def _counts(label: str, before: int, after: int) -> tuple[str, ...]:
    return label, f"{before:,}", f"{after:,}", f"{after - before:+,}" if after != before else ""


def _tuning(result: OptimizeResult, tuning: Tuning) -> str:
    rows = [("untuned, against the input", *_gains(tuning.untuned))]
    rows += [(f"{trial.choice} {trial.family}", *_gains(trial.change)) for trial in tuning.trials]
    lines = [table(["Tuning", "Speedup", "Kernels saved", "Traffic saved", "Verdict"], rows)]
    if result.precision:
        lines.append(f"Each model was measured in {result.precision.precision}, and so was the input.")
    if result.quantization and not result.quantization.abandoned:
        lines.append("Each model was measured before quantizing.")
    if tuning.stopped:
        lines.append(f"Stopped by the {tuning.stopped}, with the best so far.")
    if tuning.reverted:
        lines.append("Nothing measured as well as the input, so only the passes that keep the runtime right were run.")
    return "\n".join(lines)


def _gains(change: Change) -> tuple[object, ...]:
    return (
        "" if change.speedup is None else f"{change.speedup:.2f}×",
        "" if change.kernels is None else change.kernels,
        "" if change.activation_bytes is None else byte_size(change.activation_bytes),
        change.verdict,
    )
