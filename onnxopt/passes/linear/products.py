"""Products and reductions in the grouping that does the least work."""

from __future__ import annotations

from onnxopt.analysis.numerics import has_fp32_range, may_be_infinite
from onnxopt.graph import Node, Value
from onnxopt.graph.types import FLOATS
from onnxopt.ops import reduced_axes
from onnxopt.passes.rules import Refusal, Rewrite, Rewriter, regrouping, rule
from onnxopt.passes.shuffles.chains import reshaped


def _is_float_with_fp32_range(value: Value) -> bool:
    return value.dtype in FLOATS and has_fp32_range(value.dtype)


def _inner_product(outer: Node, slot: int) -> Node | None:
    """The MatMul that makes one operand of `outer`, if nothing else reads it and no operand is a vector."""
    inner = outer.inputs[slot].made_by("MatMul") if len(outer.inputs[slot].uses) == 1 else None
    is_of_matrices = inner and min(value.rank for value in (*inner.inputs, *outer.inputs)) > 1
    return inner if is_of_matrices and inner and inner.graph is outer.graph else None


def _regrouped(node: Node, rw: Rewriter, slot: int) -> Rewrite:
    if not (inner := _inner_product(node, slot)):
        return Refusal("it ends no chain of products")
    a, b, c = (node.inputs[0], *inner.inputs) if slot else (*inner.inputs, node.inputs[1])
    if b.const and (a.const or c.const):
        return Refusal("the weights would merge, which is for another pass")
    if any(value.made_by("DequantizeLinear") for value in (a, b, c)):
        return Refusal("an operand is quantized")
    m, k, n, p = map(rw.sizes.dim, (*a.shape[-2:], *c.shape[-2:]))
    left_first, right_first = m * n * (k + p), k * p * (m + n)
    if (left_first >= right_first) if slot else (right_first >= left_first):
        return Refusal("the other order takes no fewer multiplications")
    if not _is_float_with_fp32_range(node.output) or any(map(may_be_infinite, (a, b, c))):
        return Refusal("the other partial product could leave its type's range")
    return rw.op("MatMul", rw.op("MatMul", a, b), c) if slot else rw.op("MatMul", a, rw.op("MatMul", b, c))


@rule("MatMul")
@regrouping
def group_to_the_right(node: Node, rw: Rewriter) -> Rewrite:
    """(a @ b) @ c -> a @ (b @ c), where that takes fewer multiplications."""
    return _regrouped(node, rw, 0)


@rule("MatMul")
@regrouping
def group_to_the_left(node: Node, rw: Rewriter) -> Rewrite:
    """a @ (b @ c) -> (a @ b) @ c, where that takes fewer multiplications."""
    return _regrouped(node, rw, 1)


@rule("MatMul", enables=("affine", "contractions"))
def vector_as_column(node: Node, rw: Rewriter) -> Rewrite:
    """x @ w -> squeeze(x @ w[:, None]), for a constant vector. A matrix of weights takes all rows in one call."""
    x, weight = node.inputs
    if not weight.const or weight.rank != 1 or x.rank < 2:
        return Refusal("it multiplies no rows by a constant vector")
    column = rw.op("MatMul", x, reshaped(rw, weight, *weight.shape, 1))
    return reshaped(rw, column, *node.output.shape)


@rule("ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin")
@regrouping
def merge_reductions(node: Node, rw: Rewriter) -> Rewrite:
    """reduce(reduce(x, a), b) -> reduce(x, a and b), for one kind of reduction. A mean of means weighs all alike."""
    inner = node.inputs[0].made_by(node.op) if len(node.inputs[0].uses) == 1 else None
    if not inner:
        return Refusal("it follows no like reduction")
    if node.op in ("ReduceMean", "ReduceSum") and not _is_float_with_fp32_range(node.output):
        return Refusal("the longer sum could leave its type's range, or round differently")
    x, first = inner.inputs[0], reduced_axes(inner)
    remaining = [axis for axis in range(x.rank) if inner.output.rank == x.rank or axis not in first]
    axes = sorted({*first, *(remaining[axis] for axis in reduced_axes(node))})
    if not axes or not all(rw.is_nonempty(x.shape[axis]) or node.op == "ReduceSum" for axis in axes):
        return Refusal("it may reduce no elements")
    keeps_axes = node.output.rank > x.rank - len(axes)
    return reshaped(rw, rw.op(node.op, x, axes=axes, keepdims=int(keeps_axes)), *node.output.shape)
