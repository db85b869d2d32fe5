"""Plain text for terminals. Nothing here interprets markup, so a name from a model is only ever a name."""

from __future__ import annotations

import unicodedata
from collections.abc import Iterable, Mapping, Sequence


def plain(text: object) -> str:
    """One line in which control characters, such as a terminal's escapes, are spelled out."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))


def table(headers: Sequence[str], rows: Iterable[Sequence[object]], align: str = "") -> str:
    """Columns under a rule. `align` has "<" or ">" for each column; by default only the first is set left.

    The last cell of a short row runs on over the remaining columns.
    """
    lines = [[plain(cell) for cell in row] for row in (headers, *rows)]
    sized = [line if len(line) == len(headers) else line[:-1] for line in lines]
    widths = [max(_width(line[i]) for line in sized if i < len(line)) for i in range(len(headers))]
    lines.insert(1, ["-" * width for width in widths])
    sides = (align or "<").ljust(len(headers), ">")
    return "\n".join("  ".join(map(_pad, line, widths, sides)).rstrip() for line in lines)


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(0 if unicodedata.combining(c) else 1 + (unicodedata.east_asian_width(c) in "WF") for c in text)


def _pad(text: str, width: int, side: str) -> str:
    padding = " " * (width - _width(text))
    return text + padding if side == "<" else padding + text


def byte_size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if abs(count) < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.0f} TB"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def sizes(by_symbol: Mapping[str, int]) -> str:
    return plain(" ".join(f"{name}={size}" for name, size in by_symbol.items()))
