"""What `bench` measured, for a terminal."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from onnxopt.commands.bench import BenchResult, BenchRow
from onnxopt.report.text import plain, plural, sizes, table
from onnxopt.runtime.comparison import worst
from onnxopt.runtime.timing import Speedup


def render(result: BenchResult) -> str:
    parts = []
    for at, group in itertools.groupby(result.rows, lambda row: row.sizes):
        rows = list(group)
        parts.append((f"{sizes(at)}\n" if at else "") + _timings(rows))
        if any(row.outputs for row in rows):
            parts.append(_errors(rows))
        parts += [_profile(row) for row in rows if row.layers]
    facts = result.environment
    threads = plural(result.threads, "thread") if result.threads else "all cores"
    machine = [facts["cpu"], threads, facts["gpu"], f"ONNX Runtime {facts['onnxruntime']}", facts["tensorrt"]]
    return "\n\n".join([*parts, ", ".join(map(plain, filter(None, machine)))])


def gain(speedup: Speedup) -> str:
    if not speedup.measurable:
        return "no measurable difference"
    return f"{speedup.ratio:.2f}× ({speedup.low:.2f}–{speedup.high:.2f})"


def _figure(number: float | None) -> str:
    return "" if number is None else f"{number:.3g}" if number < 999.5 else f"{number:,.0f}"


def _timings(rows: Sequence[BenchRow]) -> str:
    has_gpu = any(row.latency and row.latency.compute_ms is not None for row in rows)
    headers = ["Backend", "Model", "Kernels", "Load s", "Median ms", "p95", "p99", "Runs/s"]
    if has_gpu:
        headers += ["Compute ms", "CUDA graph"]
    lines, previous = [], None
    for row in rows:
        cells = [row.backend, row.model, row.kernels or "", f"{row.load_seconds:.2f}" if row.load_seconds else ""]
        if time := row.latency:
            cells += map(_figure, [time.median_ms, time.p95_ms, time.p99_ms, time.runs_per_second])
            if has_gpu:
                cells += [_figure(time.compute_ms), {True: "yes", False: "no", None: ""}[row.cuda_graph]]
            cells.append(gain(row.speedup) if row.speedup else "")
        else:
            cells.append(f"not run: {'as above' if row.problem == previous else row.problem}")
        lines.append(cells)
        previous = row.problem
    timings = table([*headers, "Speedup (95% interval)"], lines, "<<")
    if has_gpu:
        return f"{timings}\nOn a GPU, the latencies include the transfers, and the speedup is that of the compute time."
    return timings


def _errors(rows: Sequence[BenchRow]) -> str:
    lines = []
    for row in (row for row in rows if row.outputs):
        error = worst(list(row.outputs))
        figures = f"{error.max_abs:.1e}", f"{error.max_rel:.1e}", f"{error.cosine:.6f}"
        lines.append((row.backend, row.model, *figures, "agree" if error.agrees else "DIFFER"))
    return table(["Backend", "Model", "Absolute error", "Relative error", "Cosine", "Outputs"], lines, "<<")


def _profile(row: BenchRow) -> str:
    layers = [(layer.name, layer.operator, _figure(layer.ms)) for layer in row.layers]
    return table([f"Layer of {row.model} on {row.backend}", "Operator", "ms"], layers, "<<")
