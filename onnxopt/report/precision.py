"""A conversion to mixed precision, for the terminal."""

from __future__ import annotations

from typing import TYPE_CHECKING

from onnxopt.report.text import plain, plural

if TYPE_CHECKING:
    from onnxopt.workflows.precision import Conversion

_NAMED = 8


def render(conversion: Conversion) -> str:
    line = f"{conversion.precision}: {plural(conversion.converted, 'node')} converted, with "
    line += f"{plural(conversion.casts, 'new cast')}. "
    if conversion.error is None:
        lines = [line + "The error was not measured."]
    else:
        lines = [line + f"Against fp32, the error is {conversion.error:.2g} and the cosine {conversion.cosine:.6f}."]
    by_reason: dict[str, list[str]] = {}
    for kept in conversion.kept:
        by_reason.setdefault(kept.reason, []).append(kept.node)
    for reason, nodes in by_reason.items():
        more = f" and {len(nodes) - _NAMED} more" if len(nodes) > _NAMED else ""
        lines.append(plain(f"  In fp32, because {reason}: {', '.join(nodes[:_NAMED])}{more}"))
    return "\n".join(lines)
