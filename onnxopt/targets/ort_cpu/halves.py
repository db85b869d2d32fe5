"""An fp16 model's arithmetic, written in fp32.

On x86, ONNX Runtime computes it in fp32 anyway. But it adds those casts last, when its fusions and its blocked layout
have passed the fp16 nodes by. The interface stays fp16, and so do the weights, whose casts it folds as it loads.
"""

from __future__ import annotations

from onnx import TensorProto

from onnxopt.analysis.numerics import is_sensitive, rounds
from onnxopt.graph import Node, Value
from onnxopt.ops import QUANTIZERS, Family, is_pure, operator
from onnxopt.passes.invariants.loading import would_crash_in_fp16
from onnxopt.passes.rules import Refusal, Rewrite, Rewriter, rule
from onnxopt.passes.target_info import Narrowings
from onnxopt.precision.half.recast import data_slots, gaps_opened

HALF, FLOAT = TensorProto.FLOAT16, TensorProto.FLOAT
_NAME_THEIR_TYPE = ("Cast", "CastLike", "BitCast", "EyeLike", *QUANTIZERS)
_NOT_HALF = Refusal("it gives no fp16")


@rule()
def in_single_precision(node: Node, rw: Rewriter) -> Rewrite:
    """f(x) -> half(f(float(x))) for an fp16 x, with no rounding between two such nodes."""
    if not node.outputs or node.output.dtype != HALF:
        return _NOT_HALF
    if not rw.target.processor.block or rw.target.precision == "fp16":
        return Refusal("the processor may have fp16 kernels, or fp16 is asked for")
    slots, narrowings = data_slots(node, HALF), rw.memo(Narrowings)
    if not slots or not _is_plain(node) or gaps_opened(node, HALF, FLOAT, rw.opset):
        return Refusal("it has no plain counterpart in fp32")
    activations = [node.inputs[slot] for slot in slots if not node.inputs[slot].const]
    saves_casts = all(value.producer in narrowings and value.sole_consumer for value in activations)
    if not activations or not (rounds(node) or saves_casts or would_crash_in_fp16(node)):
        return Refusal("it only moves elements, which is quicker in fp16")
    if operator(node).family is Family.REDUCE and node.op != "ReduceMean":
        return Refusal("no fusion takes this reduction, and a long one comes out far apart in the two types")
    if any(map(is_sensitive, node.outputs)):
        return Refusal("another rounding could tip a Floor, a comparison or their like")

    def widened(value: Value) -> Value:
        cast = value.producer
        return cast.inputs[0] if cast and cast in narrowings else rw.op("Cast", value, to=FLOAT)

    def narrowed(value: Value) -> Value:
        narrowings.add(cast := rw.node("Cast", [value], 1, {"to": HALF}))
        return cast.output

    in_fp32 = rw.like(node, *(widened(value) if slot in slots else value for slot, value in enumerate(node.inputs)))
    pairs = zip(node.outputs, in_fp32.outputs, strict=True)
    return {old: narrowed(new) if old.dtype == HALF else new for old, new in pairs}


def _is_plain(node: Node) -> bool:
    """A fused operator has fp16 kernels of its own, and a cast would break a quantized group."""
    is_standard = "::" not in node.op or node.op.startswith("onnxopt::")
    if not is_standard or node.subgraphs or node.op in _NAME_THEIR_TYPE or not is_pure(node):
        return False
    neighbours = (*(value.producer for value in node.inputs), *node.output.consumers)
    return not any(other and other.op in QUANTIZERS for other in neighbours)
