"""The nodes that TensorRT has no kernel for."""

from __future__ import annotations

from collections.abc import Iterator

from onnx import TensorProto

from onnxopt.analysis.availability import _name, _values
from onnxopt.graph import Node, enclosing
from onnxopt.ops import Family, operator
from onnxopt.targets.tensorrt.limits import has_zero_point, limits

_TENSORRT_WITHOUT_BF16 = frozenset({"ConvTranspose", "GlobalLpPool", "GRU", "HardSwish", "LpNormalization", "Mish"})
_TENSORRT_WITH_UINT8 = frozenset({"Cast", "DequantizeLinear", "Identity", "Shape", "Size"})
_TENSORRT_LOWERED = frozenset({"ConvInteger", "DynamicQuantizeLinear", "MatMulInteger"})
"""The last stages always spell these out, so until then a definition may use them."""
_HALVES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)
_PEEPHOLES = 7  # LSTM's input


def tensorrt(node: Node, opset: int) -> Iterator[str]:
    """The gaps in either edition of TensorRT."""
    if node.op in _TENSORRT_LOWERED:
        return
    if node.op in limits.UNSUPPORTED or node.op in limits.CLASSIC_ONLY:
        yield f"TensorRT has no {node.op}"
    for restriction in (*limits.RESTRICTIONS, *limits.RTX_RESTRICTIONS):
        if node.op in restriction.ops and restriction.applies(node):
            yield f"TensorRT's {node.op} {restriction.problem}"
    for value in _values(node):
        if value.dtype not in limits.TYPES:
            yield f"TensorRT has no {_name(value.dtype)} tensors"
        if value.dtype == TensorProto.UINT8 and not value.const and node.op not in _TENSORRT_WITH_UINT8:
            yield "TensorRT cannot compute in uint8"
        if value.dtype == TensorProto.BFLOAT16 and node.op in _TENSORRT_WITHOUT_BF16:
            yield f"TensorRT has no bf16 {node.op}"
        if len(value.type.shape or ()) > limits.MAX_RANK:
            yield f"TensorRT's tensors have {limits.MAX_RANK} dimensions at most"
    if node.op == "LSTM" and node.input(_PEEPHOLES).dtype in _HALVES:
        yield "TensorRT's LSTM has peepholes only in fp32"
    if _shuffles_quantized(node):
        yield "TensorRT takes a quantized activation only straight to a DequantizeLinear or out of the model"
    is_in_scan = any(outer.op == "Scan" for outer in enclosing(node))
    if is_in_scan and any(value.dtype in _HALVES for value in _values(node)):
        yield "TensorRT cannot mix precisions in the body of a Scan"


def _shuffles_quantized(node: Node) -> bool:
    """Whether a node shuffles the result of a QuantizeLinear that TensorRT would otherwise have."""
    quantizer = node.input(0).made_by("QuantizeLinear")
    if not quantizer or operator(node).family is not Family.SHUFFLE:
        return False
    return quantizer.output.dtype == TensorProto.INT8 and not has_zero_point(quantizer)
