"""The page that `--report` writes for optimize, bench and check."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from onnxopt.commands.bench import BenchResult, BenchRow
from onnxopt.commands.check.results import CheckResult, ModelCheck
from onnxopt.optimizer import OptimizeResult
from onnxopt.report import check as check_text
from onnxopt.report.bench import gain
from onnxopt.report.gain import lines as gain_lines
from onnxopt.report.html import sections
from onnxopt.report.html.markup import Html, badge, card, page, table, tag, tiles
from onnxopt.report.optimize import verdict_lines
from onnxopt.report.text import byte_size, plural, sizes

if TYPE_CHECKING:
    from onnxopt.optimizer.explanation import Explanation

Tile = tuple[str, object, str]


def optimize_page(result: OptimizeResult, measured: BenchResult | None) -> str:
    """`measured` is the bench of the input against the output, where that could be run."""
    if measured:
        rows = (replace(row, model="Before" if row.baseline else "After") for row in measured.rows)
        measured = replace(measured, rows=tuple(rows))
    verification = result.verification
    label = badge("verified" if result.verified else "not verified", result.verified)
    detail = " ".join(line for line in verdict_lines(result) if not line.startswith(" "))
    return page(
        "optimize",
        result.input.name if result.input else "Model",
        tag("p", label, f" {detail} The target is {result.target}."),
        tag("p", " ".join(gain_lines(result.gain))),
        tiles([*_speed_tiles(measured.rows if measured else ()), *_size_tiles(result)]),
        sections.messages("note", [*result.warnings, *(measured.warnings if measured else ())]),
        sections.quantized(result.quantization),
        *(_measurements(measured) if measured else ()),
        sections.operators(result.before, result.after),
        sections.passes(result.passes),
        sections.errors("The worst over all feeds.", [("", difference) for difference in verification.outputs]),
        *(_explanation(result.explanation) if result.explanation else ()),
        _environment(measured) if measured else None,
    )


def bench_page(result: BenchResult) -> str:
    optimization, names = result.optimization, list(dict.fromkeys(row.model for row in result.rows))
    outputs = [(f"{row.model}, {_setting(row)}", d) for row in result.rows for d in row.outputs]
    return page(
        "bench",
        " against ".join(names) if 0 < len(names) <= 2 else plural(len(names), "model"),
        tiles([*_speed_tiles(result.rows), *(_size_tiles(optimization) if optimization else ())]),
        sections.messages("note", result.warnings),
        *_measurements(result),
        sections.operators(optimization.before, optimization.after) if optimization else None,
        sections.passes(optimization.passes) if optimization else None,
        sections.errors("Against the first model in ONNX Runtime on the CPU.", outputs),
        _environment(result),
    )


def check_page(result: CheckResult) -> str:
    headings, rows = check_text.overview(result)
    linked = [
        [tag("a", name, href=f"#model-{index}"), badge(status.lower(), model.passed), *cells]
        for index, (model, (name, status, *cells)) in enumerate(zip(result.models, rows, strict=True))
    ]
    details = [_model_check(index, model) for index, model in enumerate(result.models)]
    return page(
        "check", check_text.tally(result).capitalize(), card("Models", "", table(headings, linked, "<<")), details
    )


def _model_check(index: int, model: ModelCheck) -> Html:
    timed = []
    if timing := model.timing:
        ratio = timing.ratio
        remark = f"{ratio.ratio:.2f} of the time ({ratio.low:.2f}–{ratio.high:.2f}), budget {timing.budget:g}"
        timed = [("Original", timing.original, ""), ("Optimized", timing.optimized, remark)]
    return tag(
        "article",
        tag("h2", model.name, " ", badge(check_text.status(model).lower(), model.passed), id=f"model-{index}"),
        sections.messages("failure", [failure.message for failure in model.failures]),
        sections.messages("note", model.notes),
        sections.errors("Against the golden.", [("", difference) for difference in model.outputs]),
        sections.quantized(model.quantization),
        sections.latencies("Latency in ONNX Runtime", timed),
        sections.operators(model.before, model.after),
        sections.kernels([("Optimized", model.kernels)]),
        sections.passes(model.passes),
    )


def _setting(row: BenchRow) -> str:
    return f"{row.backend} {sizes(row.sizes)}".strip()


def _contests(rows: Sequence[BenchRow]) -> Iterator[list[BenchRow]]:
    """The rows that took turns with each other, the baseline first."""
    numbers = itertools.accumulate(row.baseline for row in rows)
    for _, group in itertools.groupby(zip(numbers, rows, strict=True), lambda pair: pair[0]):
        yield [row for _, row in group]


def _speed_tiles(rows: Sequence[BenchRow]) -> list[Tile]:
    found: list[Tile] = []
    for first, *others in _contests(rows):
        for row in others:
            if speedup := row.speedup:
                interval = f"95%: {speedup.low:.2f}–{speedup.high:.2f}" if speedup.measurable else gain(speedup)
                found.append((f"Speedup on {row.backend}", f"{speedup.ratio:.2f}×", interval))
            if first.kernels and row.kernels:
                found.append(sections.change("TensorRT kernels", f"{first.kernels:,}", f"{row.kernels:,}"))
    return found if len({label for label, _, _ in found}) == len(found) else []  # a sweep has no single headline


def _size_tiles(result: OptimizeResult) -> list[Tile]:
    before, after = result.before, result.after
    return [
        sections.change("Nodes", f"{before.nodes:,}", f"{after.nodes:,}"),
        sections.change("Shuffles", f"{before.shuffles:,}", f"{after.shuffles:,}"),
        sections.change("Weights", byte_size(before.weight_bytes), byte_size(after.weight_bytes)),
    ]


def _measurements(result: BenchResult) -> Iterator[Html | None]:
    for rows in _contests(result.rows):
        timed = [(row.model, row.latency, gain(row.speedup) if row.speedup else "") for row in rows if row.latency]
        yield sections.latencies(f"Latency on {_setting(rows[0])}", timed)
        yield sections.kernels([(row.model, row.kernel_kinds) for row in rows if row.kernel_kinds])
        for row in (row for row in rows if row.layers):
            layers = [(layer.name, layer.operator, f"{layer.ms:.3g}") for layer in row.layers]
            yield card(
                f"Costliest layers of {row.model}", _setting(row), table(["Layer", "Operator", "ms"], layers, "<<")
            )


def _explanation(explained: Explanation) -> Iterator[Html]:
    from onnxopt.report import explanation

    note = explanation.ESTIMATES if explanation.has_costs(explained) else ""
    for section in explanation.sections(explained, explanation.PAGE):
        entries = [
            tag(
                "div.entry",
                tag("b", heading),
                tag("dl", [[tag("dt", name), tag("dd", text)] for name, text in details]),
            )
            for heading, details in section.entries
        ]
        yield card(section.title, note, entries, tag("p.muted", section.remark) if section.remark else None)


def _environment(result: BenchResult) -> Html:
    facts = {**result.environment, "threads": result.threads or "all cores"}
    problems = dict.fromkeys((row.backend, f"not timed: {row.problem}") for row in result.rows if row.problem)
    rows = [*((name, value) for name, value in facts.items() if value is not None), *problems]
    return card("Environment", "", tag("dl", [[tag("dt", name), tag("dd", value)] for name, value in rows]))
