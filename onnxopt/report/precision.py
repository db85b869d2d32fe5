"""What converting to 16 bits or quantizing did, and the quality of a lossy model."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from onnxopt.report.blocks import Block, Item, Section, Table
from onnxopt.report.text import groups, plural

if TYPE_CHECKING:
    from onnxopt.precision.half.conversion import Conversion
    from onnxopt.precision.quantization.results import Quantization
    from onnxopt.precision.validation import Kept
    from onnxopt.runtime.quality import Quality

MEASURES = {"Centred cosine": "cosine", "Agreement": "agreement", "Overlap": "overlap"}


def conversion(result: Conversion) -> Section:
    if result.error is None:
        error = "No float output was measured." if result.outputs else "The error was not measured."
    else:
        cosine = "" if result.cosine is None else f" and the cosine {result.cosine:.6f}"
        error = f"Against fp32, the error is {result.error:.2g}{cosine}."
    details = [
        f"{output.output}: {output.changed:,} of {plural(output.elements, 'element')} changed"
        for output in result.outputs
        if output.changed is not None and output.elements is not None
    ]
    if result.unmeasured:
        details.append(f"Not measured: {', '.join(output.output for output in result.unmeasured)}")
    details += _by_reason("In fp32", result.kept)
    counts = f"{plural(result.converted, 'node')} converted, with {plural(result.casts, 'new cast')}"
    return Section("Precision", [Item(f"{result.precision}: {counts}. {error}", details)])


def quantization(result: Quantization) -> Section:
    blocks: list[Block] = []
    if result.abandoned:
        blocks.append(f"{result.precision}: nothing is quantized, because {result.abandoned}.")
    else:
        forms = ", ".join(f"{count:,} in {name}" for name, count in result.forms.items())
        blocks.append(f"{result.precision}: {forms}. The weights are {result.size:.2f} of the input's size.")
        if result.speedup is not None:
            blocks.append(f"It runs {result.speedup:.2f}× as fast as this target's fp32 model.")
        if added := ", ".join(result.contrib_operators):
            blocks.append(f"It now has com.microsoft operators, which only ONNX Runtime runs: {added}.")
        calibration, held_back = plural(result.calibration_feeds, "sample"), plural(result.held_back_feeds, "sample")
        blocks.append(f"It was calibrated on {calibration}. The error was measured on {held_back} held out.")
    blocks += measures(result.outputs)
    if result.missed_by_fastest:
        blocks.append(Item("The fastest forms would miss these bounds:", result.missed_by_fastest))
    blocks += _by_reason("Not quantized", result.wide)
    return Section("Quantization", blocks)


def measures(outputs: Sequence[Quality]) -> list[Block]:
    """A table of each output's quality. Outputs with similar names share a row."""
    rows = []
    for name, alike in groups((output.output, output.kind, output) for output in outputs):
        error = max(each.error for each in alike)
        rows.append((name, alike[0].kind, f"{alike[0].rows:,}", *worst_measures(alike).values(), f"{error:.2g}"))
    return [Table(["Output", "Kind", "Rows", *MEASURES, "Relative error"], rows, "<<")] if rows else []


def worst_measures(outputs: Sequence[Quality]) -> dict[str, str]:
    """Each measure's lowest value, by its heading. It is blank where no output has it."""
    found = {}
    for heading, name in MEASURES.items():
        figures = [figure for output in outputs if (figure := getattr(output, name)) is not None]
        found[heading] = f"{min(figures):.4f}" if figures else ""
    return found


def _by_reason(state: str, nodes: Sequence[Kept]) -> list[str]:
    names: dict[str, list[str]] = {}
    for kept in nodes:
        names.setdefault(kept.reason, []).append(kept.node)
    return [f"{state}, because {reason}: {', '.join(some)}" for reason, some in names.items()]
