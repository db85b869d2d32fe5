"""Makes a model report the range of each of its fp32 values, so that no run has to keep the values themselves."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator

from onnx import helper

from onnxopt.graph import Builder, Model, Value
from onnxopt.precision.half.recast import FLOAT, tentatively


@contextlib.contextmanager
def probed(model: Model) -> Iterator[list[Value]]:
    """Within the block the model has one output: the least and the greatest finite element of each yielded value.

    Values inside subgraphs cannot be seen.
    """
    main = model.graph
    results = (value for node in main.sorted() for value in node.outputs if value.uses and not value.const)
    values = [value for value in (*main.inputs, *results) if value.dtype == FLOAT]
    outputs, infos = list(main.outputs), main.output_infos
    build = Builder(main, model.opset)
    with tentatively(model):
        zero, infinity, flat = build.scalar(0, FLOAT), build.scalar(math.inf, FLOAT), build.ints([1])
        ends = [build.op("Reshape", zero, flat)]  # Concat needs an operand even when there is no value
        for value in values:
            mark = main.journal.mark()
            finite = value
            if build.has("Where"):
                finite = build.op("Where", build.op("Less", build.op("Abs", value), infinity), value, zero)
            ends += [build.op("Reshape", build.op(op, finite, keepdims=0), flat) for op in ("ReduceMin", "ReduceMax")]
            for node, _, _ in main.journal.edits[mark:]:
                node.place = value.producer.place if value.producer else -1
        report = build.op("Slice", build.op("Concat", *ends, axis=0), starts=[1], ends=[len(ends)])
        main.set_outputs([report], [helper.make_tensor_value_info("onnxopt_ranges", FLOAT, [len(ends) - 1])])
        try:
            yield values
        finally:
            main.set_outputs(outputs, infos)
