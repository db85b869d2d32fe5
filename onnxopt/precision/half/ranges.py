"""Measures the range of each fp32 value. The model reduces the values itself, so that no run has to keep them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from onnxopt.graph import Array, Builder, Graph, Model, Type, Value
from onnxopt.precision.expose import expose
from onnxopt.precision.half.recast import FLOAT, graphs_of, tentatively

Range = tuple[float, float]


def measure_ranges(model: Model, run: Callable[[], Iterable[Mapping[str, Array]]]) -> dict[Value, Range]:
    """The least and the greatest finite element of each value, widened to include 0.

    `run` runs the model as it is when called, and gives its outputs for each sample.
    """
    ranges: dict[Value, Range] = {}
    with tentatively(model):
        floats = {graph: _floats(graph) for graph in graphs_of(model)}
        reports = {_report(graph, values): values for graph, values in floats.items()}
        with expose(model, list(reports)) as exposed:
            runs = list(run())
    for report, output in exposed.items():
        rows = [row for outputs in runs for row in output.read(outputs)]
        values = reports[report]
        extremes = np.reshape(rows, (len(rows), 1 + 2 * len(values)))
        lows, highs = extremes[:, 1::2].min(0, initial=0), extremes[:, 2::2].max(0, initial=0)
        ranges.update(zip(values, zip(lows.tolist(), highs.tolist(), strict=True), strict=True))
    return ranges


def _floats(graph: Graph) -> list[Value]:
    results = (value for node in graph.sorted() for value in node.outputs if value.uses and not value.const)
    return [value for value in (*graph.inputs, *results) if value.dtype == FLOAT]


def _report(graph: Graph, values: Sequence[Value]) -> Value:
    """A vector of a 0, which keeps it from being empty, and then the least and the greatest element of each value."""
    build = Builder(graph, graph.opset)
    zero, infinity, flat = build.scalar(0, FLOAT), build.scalar(math.inf, FLOAT), build.ints([1])
    parts = [build.op("Reshape", zero, flat)]
    for value in values:
        mark = graph.journal.mark()
        finite = value
        if build.has("Where"):
            finite = build.op("Where", build.op("Less", build.op("Abs", value), infinity), value, zero)
        parts += [build.op("Reshape", build.op(op, finite, keepdims=0), flat) for op in ("ReduceMin", "ReduceMax")]
        for node, _, _ in graph.journal.edits[mark:]:
            node.place = value.producer.place if value.producer else -1
    report = build.op("Concat", *parts, axis=0)
    report.type = Type(FLOAT, (len(parts),))
    return report
