"""Arithmetic on sizes that only a run can tell, in forms that hold at every opset and for sizes of 0."""

from __future__ import annotations

from collections.abc import Sequence

from onnxopt.graph import NotConstant, Value
from onnxopt.passes.rules import Rewriter
from onnxopt.passes.shape_nodes import ALLOW_ZERO_OPSET, materialize
from onnxopt.symbolic import Dim
from onnxopt.symbolic.algebra import broadcast_operands


def computed(rw: Rewriter, dims: Sequence[Dim], near: Sequence[Value], *, scalar: bool = False) -> Value:
    """Like `materialize`, but it refuses the rewrite if the sizes cannot be computed.

    One size that is a broadcast of others is read from a vector that is broadcast so.
    """
    if value := materialize(rw, dims, near, scalar=scalar):
        return value
    first, *others = broadcast_operands(dims[0])
    if len(dims) > 1 or scalar or not others:
        raise NotConstant("a size cannot be computed outside the subgraph")
    stand_in = rw.op("ConstantOfShape", computed(rw, [first], near))
    for other in others:
        stand_in = rw.op("Expand", stand_in, computed(rw, [other], near))
    return rw.op("Shape", stand_in)


def length(rw: Rewriter, x: Value, axis: int) -> Value:
    """The size of one axis, as a vector of one."""
    return rw.op("Gather", rw.op("Shape", x), rw.ints([axis]))


def as_scalar(rw: Rewriter, x: Value) -> Value:
    return x if x.type.shape == () else rw.op("Reshape", x, rw.ints([]))


def flattened(rw: Rewriter, x: Value) -> Value:
    return rw.op("Reshape", x, rw.ints([-1]))


def unflattened(rw: Rewriter, flat: Value, sizes: Sequence[Value]) -> Value:
    """A vector in the shape of these sizes, each a vector of one.

    Before `allowzero`, a 0 in a Reshape's target copies the operand's size. So the operand first gets an axis for each
    size, which is cut to be empty where that size is 0.
    """
    target = rw.op("Concat", *sizes, axis=0)
    if rw.opset >= ALLOW_ZERO_OPSET:
        return rw.op("Reshape", flat, target, allowzero=1)
    if later := list(range(1, len(sizes))):
        ends = rw.op("Concat", *sizes[1:], axis=0)
        flat = rw.op("Slice", rw.op("Unsqueeze", flat, axes=later), starts=[0] * len(later), ends=ends, axes=later)
    return rw.op("Reshape", flat, target)


def first_rows(rw: Rewriter, x: Value, count: Value) -> Value:
    """x[:count], for a scalar count."""
    return rw.op("Slice", x, starts=[0], ends=rw.op("Unsqueeze", count, axes=[0]), axes=[0])
