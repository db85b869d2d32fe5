"""A product with a one-hot vector is a lookup, and work on what is looked up can be done on the table."""

from __future__ import annotations

import numpy as np
from onnx import TensorProto

from onnxopt.graph import Node, Tensor, Value
from onnxopt.graph.types import FLOATS
from onnxopt.ops import axis_of, maps_elements
from onnxopt.passes.projection import Projection
from onnxopt.passes.recognition import activations
from onnxopt.passes.rules import Refusal, Rewrite, Rewriter, rule
from onnxopt.passes.shuffles.chains import reshaped

_INDICES = (TensorProto.INT32, TensorProto.INT64)


def _hot_index(rw: Rewriter, x: Value, classes: int) -> Value | None:
    """The position of the 1 along x's last axis; below 0 or at least `classes` where there is none."""
    source = cast.inputs[0] if (cast := x.made_by("Cast")) else x
    if test := source.made_by("Equal"):
        for index, steps in (test.inputs, test.inputs[::-1]):
            is_range = steps.const and steps.shape[-1:] == (steps.const.size,) == (classes,)
            if is_range and steps.const and index.dtype in _INDICES and index.shape == (*x.shape[:-1], 1):
                is_counting = np.array_equal(steps.const.array().reshape(-1), np.arange(classes))
                return reshaped(rw, index, *x.shape[:-1]) if is_counting else None
    hot = source.made_by("OneHot")
    if not hot or hot.attrs.get("axis", -1) not in (-1, x.rank - 1) or (index := hot.inputs[0]).dtype not in _INDICES:
        return None
    if not (values := hot.inputs[2].const) or values.array().tolist() != [0, 1]:
        return None
    wrapped = rw.op("Add", index, rw.scalar(classes, index.dtype))
    return rw.op("Where", rw.op("Less", index, rw.scalar(0, index.dtype)), wrapped, index)


@rule("MatMul", "Gemm", enables=("lookups",))
def one_hot_product(node: Node, rw: Rewriter) -> Rewrite:
    """one_hot(i) @ W + b -> gather(W + b, i), with a last row for an i that is out of range."""
    projection = Projection.of(node)
    if not projection or rw.opset < 12 or not (index := _hot_index(rw, projection.x, projection.channels)):
        return Refusal("it reads no one-hot vector")
    rows = projection.matrices(projection.weight.array())[..., 0].T
    table = np.vstack([rows, np.zeros_like(rows[:1])]) + (projection.bias.array().reshape(-1) if projection.bias else 0)
    if not np.isfinite(table).all():
        return Refusal("a weight or a bias is not finite")
    clamped = rw.op("Clip", index, min=-1, max=projection.channels)
    return {projection.output: rw.op("Gather", rw.constant(Tensor.of(table)), clamped)}


@rule("Gather")
def into_table(node: Node, rw: Rewriter) -> Rewrite:
    """f(gather(T, i), c) -> gather(f(T, c), i), for an elementwise f, when the table is no larger than the result."""
    table, indices = node.inputs
    f = node.output.sole_consumer
    if not table.const or not f or f.graph is not node.graph or not maps_elements(f, node.output):
        return Refusal("no elementwise operator alone reads a constant table through it")
    if rw.sizes.elements(table) > rw.sizes.elements(node.output) or f.output.shape != node.output.shape:
        return Refusal("the table is the larger")
    row = table.rank - axis_of(node) - 1
    operands = []
    for value in f.inputs:
        if value and value is not node.output:
            if not value.const or any(dim != 1 for dim in value.shape[: max(value.rank - row, 0)]):
                return Refusal("another operand varies from row to row")
            value = reshaped(rw, value, *value.shape[max(value.rank - row, 0) :])
        operands.append(table if value is node.output else value)
    if f.output.dtype not in FLOATS or table.dtype == TensorProto.STRING:
        return Refusal("on integers or strings, the operator could fail on a row that is never looked up")
    is_composite = f.op == activations.COMPOSITE
    mapped = activations.build(rw, table, **f.attrs) if is_composite else rw.like(f, *operands).output
    return {f.output: rw.like(node, mapped, indices).output}
