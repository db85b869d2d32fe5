"""What loaded, still loads: no rewrite makes a pattern on which ONNX Runtime's own optimizer crashes.

The CPU provider computes an fp16 MatMul in fp32, behind Casts. To fuse a Transpose that moves the first axis behind
the batch axes, it swaps it with the Cast, and only then finds that the fusion needs operands of one rank. With that
half-edited graph ONNX Runtime 1.32 ends in a segmentation fault.
"""

from __future__ import annotations

from onnx import TensorProto

from onnxopt.graph import Graph, Node, Value
from onnxopt.passes.invariants.change import Change
from onnxopt.passes.rules import Refusal


class LoadingSurvives:
    """A model that already has the pattern is exempt, since it is meant for another runtime."""

    def __init__(self, graph: Graph) -> None:
        self._is_exempt = any(map(_may_crash, graph.walk()))

    def objection(self, change: Change) -> Refusal | None:
        if self._is_exempt:
            return None
        transposed = [value for value in change.substitutes if _has_rotated_batch(value)]
        readers = [reader for value in transposed for reader in value.consumers]
        if any(map(_may_crash, (*change.added, *readers))):
            return Refusal("ONNX Runtime may crash on this Transpose before an fp16 MatMul")
        return None


def would_crash_in_fp16(transpose: Node) -> bool:
    """Whether a node is the Transpose of such a pattern, apart from its type."""
    return _rotates_batch(transpose) and any(map(_has_unequal_ranks, transpose.output.consumers))


def _may_crash(node: Node) -> bool:
    return _has_unequal_ranks(node) and any(map(_has_rotated_batch, node.inputs))


def _has_unequal_ranks(node: Node) -> bool:
    return node.op == "MatMul" and len({len(value.type.shape or ()) for value in node.inputs}) > 1


def _has_rotated_batch(value: Value) -> bool:
    return value.dtype == TensorProto.FLOAT16 and value.producer is not None and _rotates_batch(value.producer)


def _rotates_batch(node: Node) -> bool:
    """Whether a node is a Transpose that makes the first axis one of the last two, and moves nothing else."""
    perm = tuple(node.attrs.get("perm", ())) if node.op == "Transpose" else ()
    return len(perm) > 2 and perm[:-2] == tuple(range(1, len(perm) - 1))
