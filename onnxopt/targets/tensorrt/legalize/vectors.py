"""Vectors where TensorRT needs a matrix. From a product with a batch it drops the wrong axis, at times in silence."""

from __future__ import annotations

from onnxopt.graph import Node
from onnxopt.passes.rules import Refusal, Rewrite, Rewriter, rule
from onnxopt.targets.tensorrt.limits.limits import NEED_MATRICES, is_vector_times_batch


@rule("MatMul")
def vector_as_row(node: Node, rw: Rewriter) -> Rewrite:
    """v @ B -> squeeze(unsqueeze(v) @ B), for a vector v and a batch of matrices B, which is MatMul's definition."""
    if not is_vector_times_batch(node):
        return Refusal("it multiplies no vector by a batch of matrices")
    vector, matrices = node.inputs
    row = rw.op("Unsqueeze", vector, axes=[0])
    return rw.op("Squeeze", rw.op("MatMul", row, matrices), axes=[matrices.rank - 2])


@rule(*NEED_MATRICES)
def along_a_row(node: Node, rw: Rewriter) -> Rewrite:
    """f(v) -> squeeze(f(unsqueeze(v))), for a vector v and an f that works along one axis."""
    if node.inputs[0].rank != 1:
        return Refusal("its operand is no vector")
    row = rw.op("Unsqueeze", node.inputs[0], axes=[0])
    return rw.op("Squeeze", rw.like(node, row, axis=1).output, axes=[0])
