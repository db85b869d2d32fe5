"""The CPU provider reduces along rows many times as fast as across them."""

from __future__ import annotations

from onnx import TensorProto

from onnxopt.graph import Node
from onnxopt.layout import Shuffle
from onnxopt.layout.labels import Blocked
from onnxopt.ops import axis_of, reduced_axes
from onnxopt.ops.crossing import cross
from onnxopt.ops.normalization import COMPOSITE
from onnxopt.passes.rules import Refusal, Rewrite, Rewriter, rule
from onnxopt.passes.shuffles.chains import restored, shuffled
from onnxopt.symbolic import product

SOFTMAXES = ("Softmax", "LogSoftmax")
_FEW_CLASSES, _LONG_ROWS = 32, 64


def _axes(node: Node) -> tuple[int, ...]:
    if node.op in SOFTMAXES:  # before opset 13 it takes all the axes from its own on
        return (axis_of(node, -1),) if node.graph.opset >= 13 else (node.output.rank - 1,)
    return tuple(node.attrs["axes"]) if node.op == COMPOSITE else reduced_axes(node)


@rule(COMPOSITE, "ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum", *SOFTMAXES, enables=("shuffles",))
def on_last_axes(node: Node, rw: Rewriter) -> Rewrite:
    """A normalization, a Softmax or a reduction across rows -> the same along rows, between transposes."""
    x = node.inputs[0]
    axes = _axes(node)
    shuffle = Shuffle.transpose(x.shape, (*(axis for axis in range(x.rank) if axis not in axes), *axes))
    if not shuffle.steps:
        return Refusal("it works along rows already")
    try:
        (*views, result), emit, _ = cross(node, 0, shuffle)
    except Blocked as cause:
        return Refusal(str(cause))
    assert result is not None
    y = emit(rw, [shuffled(rw, value, view) if view else value for value, view in zip(node.inputs, views, strict=True)])
    return restored(rw, y[0], result)


def is_better_in_parts(node: Node) -> bool:
    """Whether it is a Softmax over a few classes for each of many pixels, which the kernel takes one by one."""
    if node.op != "Softmax" or node.graph.opset < 13 or node.output.dtype != TensorProto.FLOAT:
        return False
    classes, *inner = node.output.shape[axis_of(node, -1) :]
    pixels = product(inner)
    has_many_pixels = not isinstance(pixels, int) or pixels >= _LONG_ROWS
    return isinstance(classes, int) and 0 < classes <= _FEW_CLASSES and has_many_pixels


@rule("Softmax")
def softmax_in_parts(node: Node, rw: Rewriter) -> Rewrite:
    """softmax(x) -> e / sum(e) with e = exp(x - max(x)), across rows that are long."""
    if not is_better_in_parts(node):
        return Refusal("the runtime's kernel is as fast")
    x, axes = node.inputs[0], [axis_of(node, -1)]
    powers = rw.op("Exp", rw.op("Sub", x, rw.op("ReduceMax", x, axes=axes)))
    return rw.op("Div", powers, rw.op("ReduceSum", powers, axes=axes))
