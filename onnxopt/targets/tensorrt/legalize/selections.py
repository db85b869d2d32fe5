"""NonZero and Compress, which TensorRT-RTX lacks. It does cut a tensor to a length that the GPU has computed."""

from __future__ import annotations

from onnx import TensorProto

from onnxopt.graph import Node, NotConstant, Value
from onnxopt.passes.rules import Refusal, Rewrite, Rewriter
from onnxopt.targets.tensorrt.legalize.rules import legalizer
from onnxopt.targets.tensorrt.legalize.tensors import (
    as_scalar,
    count_up_to,
    first_rows,
    flattened,
    length,
)


def true_positions(rw: Rewriter, mask: Value) -> Value:
    """Where a boolean vector is true, in order.

    A running count gives each position its place in a stable partition, with the true ones first:

        mask       F  T  F  T
        before     0  0  1  1      the true elements before each position, of 2 in all
        place      2  0  3  1
        ordered    1  3 | 0  2
    """
    if rw.graph.owner:
        raise NotConstant("TensorRT waits for a size only in the main graph")
    flags = rw.op("Cast", mask, to=TensorProto.INT32)
    zero = rw.op("Cast", rw.ints([0]), to=TensorProto.INT32)
    running = rw.op("CumSum", rw.op("Concat", zero, flags, axis=0), rw.ints(0))
    running = rw.op("Cast", running, to=TensorProto.INT64)
    before, count = rw.op("Slice", running, starts=[0], ends=[-1], axes=[0]), rw.op("Gather", running, rw.ints([-1]))
    positions = count_up_to(rw, length(rw, mask, 0))
    among_the_false = rw.op("Add", count, rw.op("Sub", positions, before))
    ordered = rw.op("ScatterElements", positions, rw.op("Where", mask, before, among_the_false), positions)
    return rw.op("Slice", ordered, starts=[0], ends=count, axes=[0])


def coordinates(rw: Rewriter, positions: Value, x: Value) -> list[Value]:
    """The index along each axis, for positions in the flattened x."""
    indices = []
    for axis in range(x.rank - 1, 0, -1):
        size = length(rw, x, axis)
        size = rw.op("Where", rw.op("Less", size, rw.ints(1)), rw.ints(1), size)  # runtimes refuse to divide by 0
        outer = rw.op("Div", positions, size)
        indices.append(rw.op("Sub", positions, rw.op("Mul", outer, size)))
        positions = outer
    return [positions, *reversed(indices)]


def stacked(rw: Rewriter, vectors: list[Value], axis: int) -> Value:
    return rw.op("Concat", *(rw.op("Unsqueeze", vector, axes=[axis]) for vector in vectors), axis=axis)


@legalizer("NonZero")
def non_zero(node: Node, rw: Rewriter) -> Rewrite:
    """NonZero(x) -> the coordinates of the true positions in the flattened x."""
    x = node.inputs[0]
    if not x.rank:
        return Refusal("runtimes disagree on a scalar")
    mask = flattened(rw, rw.op("Cast", x, to=TensorProto.BOOL))
    positions = true_positions(rw, mask)
    positions.type = positions.type._replace(shape=node.output.shape[1:])  # the count that its readers know
    indices = coordinates(rw, positions, x)
    if x.rank == 1:
        return stacked(rw, indices, axis=0)
    return rw.op("Reshape", rw.op("Concat", *indices, axis=0), rw.ints([x.rank, -1]))


@legalizer("Compress")
def compress(node: Node, rw: Rewriter) -> Rewrite:
    """Compress(x, mask) -> Gather(x, the true positions), of those that x has."""
    x, mask = node.inputs
    if "axis" not in node.attrs:
        x = flattened(rw, x)
    axis = node.attrs.get("axis", 0) % x.rank
    mask = first_rows(rw, flattened(rw, mask), as_scalar(rw, length(rw, x, axis)))
    return rw.op("Gather", x, true_positions(rw, mask), axis=axis)
