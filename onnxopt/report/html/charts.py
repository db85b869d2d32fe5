"""Small SVG charts that sit in table cells, where names wrap and numbers line up as in any table."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from onnxopt.report.html.markup import Html, tag

_BAR, _GAP, _PLOT_HEIGHT, _BINS = 7, 2, 46, 72
_SHOWN_PERCENT = 90  # a few stalls would squeeze everything else into one bin


def _percent(share: float) -> str:
    return f"{100 * share:.2f}%"


def _svg(label: str, height: int, *shapes: object) -> Html:
    return tag("svg", *shapes, width="100%", height=height, role="img", aria_label=label)


def series(index: int, count: int) -> str:
    """The colour's class. The first of several is the baseline."""
    return "baseline" if count > 1 and not index else f"series{max(index - 1, 0) % 3}"


def bars(values: Sequence[float], largest: float) -> Html:
    """One bar for each value, on a scale from 0 to `largest`."""
    shares = [max(value / largest, 0.004) if value > 0 else 0 for value in values]
    drawn = [
        tag(f"rect.{series(i, len(shares))}", y=i * (_BAR + _GAP), width=_percent(share), height=_BAR, rx=2)
        for i, share in enumerate(shares)
    ]
    return _svg(", ".join(f"{value:g}" for value in values), len(values) * (_BAR + _GAP) - _GAP, drawn)


def ticks(samples: Sequence[Sequence[float]]) -> list[float]:
    """Round numbers that span the bulk of several distributions."""
    low, high = min(map(min, samples)), max(float(np.percentile(one, _SHOWN_PERCENT)) for one in samples)
    rough = max(high - low, high * 0.05, 1e-9) / 4
    power = 10 ** math.floor(math.log10(rough))
    step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= rough)
    return [index * step for index in range(math.floor(low / step), math.floor(high / step) + 2)]


def histogram(samples: Sequence[float], median: float, scale: Sequence[float], colour: str) -> Html:
    """A distribution over a grid, with a line at its median. The last bin also holds what lies beyond the scale."""
    low, high = scale[0], scale[-1]
    counts, _ = np.histogram(np.clip(samples, low, high), _BINS, (low, high))

    def line(kind: str, at: float) -> Html:
        x = _percent((at - low) / (high - low))
        return tag(f"line.{kind}", x1=x, x2=x, y1=0, y2=_PLOT_HEIGHT)

    heights = [round(max(count / counts.max() * (_PLOT_HEIGHT - 6), 1.5), 1) if count else 0 for count in counts]
    columns = [
        tag(
            f"rect.{colour}", x=_percent(i / _BINS), width=_percent(0.85 / _BINS), y=f"{_PLOT_HEIGHT - h:.1f}", height=h
        )
        for i, h in enumerate(heights)
        if h
    ]
    grid = [line("grid", tick) for tick in scale]
    return _svg(f"{len(samples)} rounds, median {median:.3g} ms", _PLOT_HEIGHT, grid, columns, line("median", median))


def axis(scale: Sequence[float]) -> Html:
    labels = [tag("text", f"{at:.6g}", x=_percent(i / (len(scale) - 1)), y=11) for i, at in enumerate(scale)]
    return _svg("milliseconds", 14, labels)
