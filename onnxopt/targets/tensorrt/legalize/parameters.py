"""Operators that TensorRT has, but not with these parameters."""

from __future__ import annotations

from onnx import TensorProto

from onnxopt.graph import Node, NotConstant, parameter
from onnxopt.graph.types import FLOATS
from onnxopt.ops import axis_of, elements, integers
from onnxopt.ops.parameters import normalized
from onnxopt.passes.rules import Refusal, Rewrite, Rewriter, rule
from onnxopt.symbolic import less_equal
from onnxopt.targets.tensorrt.limits.limits import MAX_TOP_K


@rule("Slice")
def name_sliced_axes(node: Node, rw: Rewriter) -> Rewrite:
    """Slice(x, starts, ends) -> Slice(x, starts, ends, [0, 1, ...]), when there are fewer starts than axes."""
    if "axes" in node.attrs or node.input(3):
        return Refusal("it names its axes")
    count = len(node.attrs["starts"] if "starts" in node.attrs else elements(node.inputs[1]))
    if count == node.inputs[0].rank:
        return Refusal("it slices every axis")
    if not node.input(1):
        return rw.like(node, axes=range(count)).output
    axes = rw.op("Cast", rw.ints(range(count)), to=node.inputs[1].dtype)
    return rw.like(node, *node.inputs[:3], axes).output


def _prefix_read(reader: Node, slot: int, axis: int) -> int:
    """How many of the first elements along an axis a node can read of its operand."""
    if slot == 0 and reader.op == "Gather" and axis_of(reader) == axis:
        indices = integers(reader.inputs[1])
        if min(indices, default=-1) >= 0:
            return max(indices) + 1
    if slot == 0 and reader.op == "Slice":
        starts, ends = parameter(reader, "starts"), parameter(reader, "ends")
        axes = normalized(parameter(reader, "axes") or range(len(starts)), reader.inputs[0].rank)
        steps = parameter(reader, "steps") or [1] * len(starts)
        for sliced, start, end, step in zip(axes, starts, ends, steps, strict=True):
            if sliced == axis and start >= 0 and end > 0 and step > 0:
                return int(end)
    raise NotConstant("more than the first elements may be read")


@rule("TopK")
def sort_only_what_is_kept(node: Node, rw: Rewriter) -> Rewrite:
    """TopK(x, k)[:n] -> TopK(x, min(k, n))[:n], when k may be beyond TensorRT's limit and n is not."""
    axis, k = axis_of(node, -1), node.input(1)
    if less_equal(node.output.shape[axis], MAX_TOP_K) or not node.attrs.get("sorted", 1):
        return Refusal("it keeps few enough, or in no order")
    uses = [use for value in node.outputs for use in value.uses]
    kept = max((_prefix_read(reader, slot, axis) for reader, slot in uses), default=MAX_TOP_K + 1)
    if kept > MAX_TOP_K or ((least := k.made_by("Min")) and least.inputs[-1].type.data == (kept,)):
        return Refusal("too many are read, or it sorts no more than those")
    if isinstance(node.output.shape[axis], int):
        shorter = rw.node("TopK", node.inputs[:1], 2, {**node.attrs, "k": kept})
    else:
        shorter = rw.like(node, node.inputs[0], rw.op("Min", k, rw.ints([kept])))
    return {
        reader.output: rw.like(reader, new).output
        for old, new in zip(node.outputs, shorter.outputs, strict=True)
        for reader in old.consumers
    }


@rule("BatchNormalization")
def normalize_each_position(node: Node, rw: Rewriter) -> Rewrite:
    """BatchNormalization with spatial = 0 -> (x − mean) × (scale / sqrt(variance + ε)) + bias."""
    x, scale, bias, mean, variance = node.inputs
    if scale.rank == 1 or len(node.outputs) > 1:
        return Refusal("it has one scale for each channel, or it trains")
    epsilon = rw.scalar(node.attrs.get("epsilon", 1e-5), x.dtype)
    factor = rw.op("Div", scale, rw.op("Sqrt", rw.op("Add", variance, epsilon)))
    return rw.op("Add", rw.op("Mul", rw.op("Sub", x, mean), factor), bias)


@rule("ReduceMax", "ReduceMin")
def reduce_booleans(node: Node, rw: Rewriter) -> Rewrite:
    """any(x) or all(x) -> the greatest or least of x as integers > 0."""
    if node.inputs[0].dtype != TensorProto.BOOL:
        return Refusal("it reduces no booleans")
    extreme = rw.like(node, rw.op("Cast", node.inputs[0], to=TensorProto.INT32)).output
    return rw.op("Greater", extreme, rw.scalar(0, TensorProto.INT32))


def _never_shrinks(resize: Node) -> bool:
    if (scales := resize.input(2).const) and scales.size:
        return bool((scales.array() >= 1).all())
    return all(map(less_equal, resize.inputs[0].shape, resize.output.shape))


@rule("Resize")
def resize_plainly(node: Node, rw: Rewriter) -> Rewrite:
    """A linear Resize that never shrinks -> one that does not antialias, since its filter is then as narrow."""
    attrs = node.attrs
    if not attrs.get("antialias") or attrs.get("mode") != "linear" or node.output.dtype not in FLOATS:
        return Refusal("it does not antialias floats with a linear filter")
    if attrs.get("exclude_outside") or not _never_shrinks(node):
        return Refusal("it may shrink an axis, or drops what is outside")
    return rw.like(node, antialias=None).output
