"""Removes biases in attention. Softmax cancels the keys' bias, and the values' bias can be added afterwards."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from onnxopt.analysis.attention import is_row_softmax, scores_of
from onnxopt.analysis.numerics import is_moderate
from onnxopt.graph import Array, Node, Value
from onnxopt.ops import axis_of
from onnxopt.ops.crossing import chain
from onnxopt.passes.linear.affine import Affine, carried
from onnxopt.passes.projection import Projection
from onnxopt.passes.rules import Refusal, Rewrite, Rewriter, regrouping, rule
from onnxopt.passes.shuffles.chains import shuffled


def _without_bias(rw: Rewriter, value: Value, uniform_axis: int) -> tuple[Value, Array] | None:
    """(v, b) if the value is v + b, a shuffled projection whose bias does not vary along one axis."""
    top, shuffle = chain(value, private=True)
    projection = Projection.ending_at(top) if len(top.uses) == 1 else None
    if not projection or not projection.bias or value.rank < 2:
        return None
    vector = projection.bias.array().reshape([-1 if axis == projection.axis else 1 for axis in range(top.rank)])
    bias = carried(vector, shuffle)
    if bias is None or bias.shape[uniform_axis] != 1 or not is_moderate(bias, value.dtype):
        return None
    return shuffled(rw, replace(projection, bias=None).build(rw), shuffle), bias


@rule("Softmax", "LogSoftmax")
@regrouping
def drop_row_shift(node: Node, rw: Rewriter) -> Rewrite:
    """softmax(x + c) -> softmax(x) when c is the same along the row, as q @ b is in softmax(q @ (k + b))."""
    along = axis_of(node, 1 if rw.opset < 13 else -1)
    if (affine := Affine.of(node.inputs[0].producer)) and affine.scale is None and affine.shift is not None:
        row = tuple(range(along, affine.x.rank if rw.opset < 13 else along + 1))
        if not np.ptp(affine.shift, axis=row).any() and is_moderate(affine.shift, affine.x.dtype):
            return rw.like(node, affine.x).output
    if not (scores := scores_of(node)) or not (keys := _without_bias(rw, scores.product.inputs[1], -1)):
        return Refusal("nothing shifts its rows as a whole")
    return {scores.product.output: rw.op("MatMul", scores.product.inputs[0], keys[0])}


@rule("MatMul", enables=("affine",))
@regrouping
def value_bias_after(node: Node, rw: Rewriter) -> Rewrite:
    """softmax(s) @ (v + b) -> softmax(s) @ v + b, where the next projection takes it.

    A row over no keys sums to 0 and not to 1. So there must be a key, or else no result, as in self-attention.
    """
    softmax = node.inputs[0].made_by("Softmax")
    if not softmax or not is_row_softmax(softmax) or not (values := _without_bias(rw, node.inputs[1], -2)):
        return Refusal("it mixes no biased values by a Softmax")
    if node.inputs[0].rank < 2:
        return Refusal("the probabilities are a vector")
    keys = node.inputs[0].shape[-1]
    if not rw.is_nonempty(keys) and keys not in node.output.shape:
        return Refusal("there may be no keys")
    return rw.op("Add", rw.op("MatMul", node.inputs[0], values[0]), rw.constant(values[1]))
