"""The result of `check` for a terminal, as Markdown and as JUnit XML."""

from __future__ import annotations

import re
from collections import Counter
from xml.etree import ElementTree

from onnxopt.commands.check.results import CheckResult, Figure, ModelCheck
from onnxopt.report import quantization
from onnxopt.report.text import byte_size, plain, table

_HEADINGS = {
    "nodes": "Nodes",
    "shuffles": "Shuffles",
    "shuffled-bytes": "Shuffled",
    "weight-bytes": "Weights",
    "kernels": "Kernels",
    "fused-attention": "Fused attention",
}


def status(model: ModelCheck) -> str:
    return "FAILED" if not model.passed else "recorded" if model.recorded else "passed"


def tally(result: CheckResult) -> str:
    counts = Counter(status(model).lower() for model in result.models)
    return ", ".join(f"{count} {word}" for word, count in sorted(counts.items())) or "no models in this shard"


def overview(result: CheckResult) -> tuple[list[str], list[list[str]]]:
    """Headings, and a row for each model. A column that no model fills is left out."""
    rows = []
    for model in result.models:
        row = {"Model": model.name, "Result": status(model)}
        if model.outputs:
            row["Max error"] = f"{max(difference.max_abs for difference in model.outputs):.2g}"
        if model.quantization and model.quantization.outputs:
            row |= {name: text for name, text in quantization.least(model.quantization.outputs).items() if text}
        row |= {_HEADINGS[figure.name]: _figure(figure) for figure in model.figures}
        if model.timing:
            ratio = model.timing.ratio
            row["Latency ratio"] = f"{ratio.ratio:.2f} [{ratio.low:.2f}, {ratio.high:.2f}]"
        rows.append(row)
    optional = ("Max error", *quantization.MEASURES, *_HEADINGS.values(), "Latency ratio")
    headings = ["Model", "Result", *(heading for heading in optional if any(heading in row for row in rows))]
    return headings, [[row.get(heading, "") for heading in headings] for row in rows]


def _figure(figure: Figure) -> str:
    def spell(value: int | None) -> str:
        return "-" if value is None else byte_size(value) if figure.name.endswith("bytes") else f"{value:,}"

    return spell(figure.now) + (f" (was {spell(figure.golden)})" if figure.verdict in ("better", "worse") else "")


def remarks(model: ModelCheck) -> list[str]:
    return [*(failure.message for failure in model.failures), *(f"Note: {note}" for note in model.notes)]


def render(result: CheckResult) -> str:
    parts = [table(*overview(result), "<<")] if result.models else []
    for model in filter(remarks, result.models):
        parts.append("\n  ".join(map(plain, [f"{model.name}: {status(model)}", *remarks(model)])))
    ending = f"{tally(result).capitalize()}."
    if any(model.recorded for model in result.models):
        ending += f" Commit {plain(result.config.name)} and the goldens."
    return "\n\n".join([*parts, ending])


def markdown(result: CheckResult) -> str:
    headings, rows = overview(result)
    lines = [f"## onnxopt check: {tally(result)}", ""]
    lines += [f"| {' | '.join(headings)} |", "|:--|:--|" + "--:|" * (len(headings) - 2)]
    lines += [f"| {' | '.join([_code(name), *cells])} |" for name, *cells in rows]
    for model in filter(remarks, result.models):
        # An indented block is literal text, and nothing inside it can end it.
        lines += ["", f"### {_code(model.name)}: {status(model)}", "", *(f"    {plain(r)}" for r in remarks(model))]
    return "\n".join([*lines, ""])


def _code(text: str) -> str:
    """A code span, in which nothing is markup, a link or a mention. Only a table's bar reaches into one."""
    text = plain(text).replace("|", r"\x7c")
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"


def junit(result: CheckResult) -> str:
    """A test case for each model. One that could not be checked at all is an error, and not a failure."""
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(root, "testsuite", name="onnxopt check", tests=str(len(result.models)))
    for model in result.models:
        attributes = {"classname": "onnxopt.check", "name": plain(model.name), "time": f"{model.seconds:.3f}"}
        case = ElementTree.SubElement(suite, "testcase", attributes)
        if model.failures:
            first = model.failures[0]
            tag = "error" if first.kind == "error" else "failure"
            fault = ElementTree.SubElement(case, tag, type=first.kind, message=plain(first.message))
            fault.text = "\n".join(plain(failure.message) for failure in model.failures)
        if model.notes:
            ElementTree.SubElement(case, "system-out").text = "\n".join(map(plain, model.notes))
    for tag in ("failure", "error"):
        suite.set(f"{tag}s", str(len(suite.findall(f"testcase/{tag}"))))
    suite.set("time", f"{sum(model.seconds for model in result.models):.3f}")
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, "unicode")}\n'
