"""The sum before a normalization."""

from __future__ import annotations

from onnxopt.analysis.residuals import is_skip_connection
from onnxopt.graph import Node
from onnxopt.ops.normalization import NORMALIZATIONS
from onnxopt.passes.rules import Refusal, Rewrite, Rewriter, rule


@rule("Add")
def residual_as_sum(node: Node, rw: Rewriter) -> Rewrite:
    """norm(Add(x, y)) -> norm(Sum(x, y)), which ONNX Runtime leaves to its fast LayerNorm kernel."""
    reader = node.output.sole_consumer
    if not reader or reader.op not in NORMALIZATIONS or not is_skip_connection(node.output):
        return Refusal("it is no residual before a normalization")
    return rw.op("Sum", *node.inputs)
