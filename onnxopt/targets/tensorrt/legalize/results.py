"""Optional results that nothing reads. TensorRT refuses some operators that merely declare them."""

from __future__ import annotations

from onnxopt.graph import Node
from onnxopt.passes.rules import Refusal, Rewrite, Rewriter, rule
from onnxopt.targets.tensorrt.limits.limits import SINGLE_RESULT


@rule(*SINGLE_RESULT)
def first_result_only(node: Node, rw: Rewriter) -> Rewrite:
    """y, extra... = f(x) -> y = f(x), when no extra result is read. An Attention with a past must give its present."""
    if len(node.outputs) == 1 or any(value.uses for value in node.outputs[1:]) or node.input(4):
        return Refusal("it has one result, or needs the others")
    return rw.op(node.op, *node.inputs, **node.attrs)
