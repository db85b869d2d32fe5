"""A conversion to mixed precision, for the terminal."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from onnxopt.report.text import plain, plural

if TYPE_CHECKING:
    from onnxopt.precision.half.conversion import Conversion, Kept

_NAMED = 8


def _overall(conversion: Conversion) -> str:
    if conversion.error is None:
        return "No float output was measured." if conversion.outputs else "The error was not measured."
    cosine = "" if conversion.cosine is None else f" and the cosine {conversion.cosine:.6f}"
    return f"Against fp32, the error is {conversion.error:.2g}{cosine}."


def _by_output(conversion: Conversion) -> Iterator[str]:
    """What the overall figures do not tell."""
    for output in conversion.outputs:
        if output.changed is not None and output.elements is not None:
            yield f"  {output.output}: {output.changed:,} of {plural(output.elements, 'element')} changed"
    if conversion.unmeasured:
        yield f"  Not measured: {', '.join(output.output for output in conversion.unmeasured)}"


def render(conversion: Conversion) -> str:
    counts = f"{plural(conversion.converted, 'node')} converted, with {plural(conversion.casts, 'new cast')}"
    lines = [f"{conversion.precision}: {counts}. {_overall(conversion)}", *map(plain, _by_output(conversion))]
    return "\n".join([*lines, *by_reason("In fp32", conversion.kept)])


def by_reason(state: str, nodes: Sequence[Kept]) -> Iterator[str]:
    names: dict[str, list[str]] = {}
    for kept in nodes:
        names.setdefault(kept.reason, []).append(kept.node)
    for reason, some in names.items():
        more = f" and {len(some) - _NAMED} more" if len(some) > _NAMED else ""
        yield plain(f"  {state}, because {reason}: {', '.join(some[:_NAMED])}{more}")
