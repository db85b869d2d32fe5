"""What quantizing did, and the measures of a lossy model, for the terminal."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from onnxopt.report.groups import groups
from onnxopt.report.precision import by_reason
from onnxopt.report.text import plain, plural, table

if TYPE_CHECKING:
    from onnxopt.precision.quantization.results import Quantization
    from onnxopt.runtime.quality import Quality

MEASURES = {"Centred cosine": "cosine", "Agreement": "agreement", "Overlap": "overlap"}
HEADER = ("Output", "Kind", "Rows", *MEASURES, "Relative error")


def least(outputs: Sequence[Quality]) -> dict[str, str]:
    """Each measure at its worst, by its heading. It is blank where no output has it."""
    found = {}
    for heading, name in MEASURES.items():
        figures = [figure for output in outputs if (figure := getattr(output, name)) is not None]
        found[heading] = f"{min(figures):.4f}" if figures else ""
    return found


def rows(outputs: Sequence[Quality]) -> list[tuple[str, ...]]:
    """Outputs that are named alike share a row."""
    found = []
    for name, alike in groups((output.output, output.kind, output) for output in outputs):
        error = max(each.error for each in alike)
        found.append((name, alike[0].kind, f"{alike[0].rows:,}", *least(alike).values(), f"{error:.2g}"))
    return found


def measures(outputs: Sequence[Quality]) -> str:
    return table(list(HEADER), rows(outputs), "<<>>>>>")


def sentences(result: Quantization) -> Iterator[str]:
    if result.abandoned:
        yield f"{result.precision}: nothing is quantized, because {result.abandoned}."
        return
    forms = ", ".join(f"{count:,} in {name}" for name, count in result.forms.items())
    yield f"{result.precision}: {forms}. The weights are {result.size:.2f} of the input's size."
    if result.speedup is not None:
        yield f"It runs {result.speedup:.2f}× as fast as this target's fp32 model."
    if result.contrib_operators:
        added = ", ".join(result.contrib_operators)
        yield f"It now has com.microsoft operators, which only ONNX Runtime runs: {added}."
    feeds = plural(result.calibration_feeds, "feed"), plural(result.held_back_feeds, "feed")
    yield f"It was calibrated on {feeds[0]}. The error is that on {feeds[1]} held back."


def render(result: Quantization) -> str:
    lines = [*map(plain, sentences(result))]
    if result.outputs:
        lines.append(measures(result.outputs))
    return "\n".join([*lines, *by_reason("Not quantized", result.wide)])
