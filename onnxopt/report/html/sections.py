"""The parts that several commands' pages share. Each is None where it has nothing to show."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from onnxopt.analysis.summary import Summary
from onnxopt.optimizer import PassReport
from onnxopt.precision.quantization.results import Quantization
from onnxopt.report import quantization
from onnxopt.report.html import charts
from onnxopt.report.html.markup import Html, badge, card, table, tag
from onnxopt.report.text import byte_size
from onnxopt.runtime.comparison import Difference
from onnxopt.runtime.timing import Latency


def _keyed(label: str, colour: str) -> Html:
    return tag("span.keyed", tag(f"i.{colour}"), label)


def change(label: str, before: str, after: str) -> tuple[str, str, str]:
    """A tile."""
    return label, after, "unchanged" if before == after else f"from {before}"


def latencies(title: str, timed: Sequence[tuple[str, Latency, str]]) -> Html | None:
    """Each of `timed` is a label, its latency, and what to say of it."""
    if not timed:
        return None
    scale = charts.ticks([latency.samples_ms for _, latency, _ in timed])
    rows: list[Sequence[object]] = []
    for index, (label, latency, remark) in enumerate(timed):
        colour = charts.series(index, len(timed))
        plot = charts.histogram(latency.samples_ms, latency.median_ms, scale, colour)
        figures = (f"{ms:.3g}" if ms < 999.5 else f"{ms:,.0f}" for ms in (latency.median_ms, latency.p95_ms))
        if latency.compute_ms is not None:
            remark = f"{latency.compute_ms:.3g} ms of compute" + (f": {remark}" if remark else "")
        rows.append([[_keyed(label, colour), tag("div.muted", remark)], plot, *figures])
    rows.append(["", charts.axis(scale), "", ""])
    rounds = len(timed[0][1].samples_ms)
    explanation = f"{rounds:,} interleaved rounds. The line marks the median, and the last bin holds all slower rounds."
    return card(title, explanation, table(["Model", "Milliseconds per run", "Median", "p95"], rows, "<=>>"))


def counts(title: str, noun: str, explanation: str, by_model: Sequence[tuple[str, Mapping[str, int]]]) -> Html | None:
    """How many of each kind of thing each model has."""
    tables = [counted for _, counted in by_model]
    values = {kind: [counted.get(kind, 0) for counted in tables] for counted in tables for kind in counted}
    if not values:
        return None
    largest = max(map(max, values.values()))
    order = sorted(values, key=lambda kind: (-max(values[kind]), kind))
    rows = [[kind, charts.bars(values[kind], largest), *(f"{n:,}" for n in values[kind])] for kind in order]
    rows.append([tag("b", "Total"), "", *(tag("b", f"{sum(counted.values()):,}") for counted in tables)])
    labels = [_keyed(label, charts.series(index, len(tables))) for index, (label, _) in enumerate(by_model)]
    return card(title, explanation, table([noun, "", *labels], rows, "<="))


def operators(before: Summary | None, after: Summary | None) -> Html | None:
    both = [("Before", before.operators), ("After", after.operators)] if before and after else []
    return counts("Operators", "Operator", "The nodes of the graph and of its subgraphs.", both)


def kernels(by_model: Sequence[tuple[str, Mapping[str, int]]]) -> Html | None:
    return counts("TensorRT kernels", "Kind", "The kernels of a real engine. A count is not a latency.", by_model)


def passes(reports: Sequence[PassReport]) -> Html | None:
    if not reports:
        return None
    largest = max(report.rewrites for report in reports)
    rows = [
        [
            report.name,
            charts.bars([report.rewrites], largest),
            f"{report.rewrites:,}",
            f"{report.estimated_cpu_ms:.3g} ms" if report.estimated_cpu_ms else "",
            byte_size(report.moved_bytes) if report.moved_bytes else "",
        ]
        for report in reports
    ]
    explanation = "The savings are the cost model's estimates, not measurements. Clean-up passes have none."
    return card("Passes", explanation, table(["Pass", "", "Rewrites", "CPU time saved", "Copies saved"], rows, "<="))


def errors(explanation: str, outputs: Sequence[tuple[str, Difference]]) -> Html | None:
    """Each of `outputs` says which run it is from, if there are several."""
    rows = [
        [
            [d.output, tag("div.muted", run)],
            [
                badge("agrees" if d.agrees else "differs", d.agrees),
                " ",
                d.problem or "all but zero" * (not d.conclusive),
            ],
            f"{d.max_abs:.2g}",
            f"{d.max_rel:.2g}",
            f"{d.cosine:.6f}",
        ]
        for run, d in outputs
    ]
    headings = ["Output", "Verdict", "Max error", "Relative", "Cosine"]
    return card("Errors per output", explanation, table(headings, rows, "<<")) if rows else None


def quantized(result: Quantization | None) -> Html | None:
    if result is None:
        return None
    wide = [(kept.node, kept.op, kept.reason) for kept in result.wide]
    return card(
        "Quantization",
        " ".join(quantization.sentences(result)),
        table(quantization.HEADER, quantization.rows(result.outputs), "<<") if result.outputs else None,
        table(["Not quantized", "Operator", "Because"], wide, "<<<") if wide else None,
    )


def messages(kind: str, lines: Sequence[str]) -> Html | None:
    return tag(f"ul.messages.{kind}", [tag("li", line) for line in lines]) if lines else None
