"""A kernel for 16 bits keeps its squares, sums and coordinates in fp32, and so must the nodes that replace it."""

from __future__ import annotations

import functools
from collections.abc import Callable

from onnx import TensorProto

from onnxopt.graph import Node, Value
from onnxopt.passes.rules import Refusal, Rewrite, Rewriter

_HALVES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)


def computed_in_fp32(apply: Callable[[Node, Rewriter], Rewrite]) -> Callable[[Node, Rewriter], Rewrite]:
    """Mark a rule that is to spell out a node of 16 bits in fp32, between casts."""

    @functools.wraps(apply)
    def widened(node: Node, rw: Rewriter) -> Rewrite:
        if node.output.dtype not in _HALVES:
            return apply(node, rw)
        operands = (rw.op("Cast", x, to=TensorProto.FLOAT) if x.dtype in _HALVES else x for x in node.inputs)
        wide = rw.like(node, *operands)
        rewrite = apply(wide, rw)
        if isinstance(rewrite, Refusal):
            return rewrite
        results = {wide.output: rewrite} if isinstance(rewrite, Value) else rewrite
        pairs = zip(node.outputs, wide.outputs, strict=True)
        return {old: rw.op("Cast", results[new], to=old.dtype) for old, new in pairs if new in results}

    return widened
