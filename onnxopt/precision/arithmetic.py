"""The precision that a model computes in, which sets the tolerance for its outputs."""

from __future__ import annotations

import re

from onnx import TensorProto

from onnxopt.graph import Model, Node
from onnxopt.graph.types import FLOATS
from onnxopt.runtime.comparison import Precision, coarsest

_INT8_ACCURACY = 4  # the level at which ONNX Runtime rounds a product's activations to 8 bits
_QUANTIZERS = re.compile(r"(.*::)?(QuantizeLinear|DynamicQuantize.*|QLinear.*|QAttention)")
_PRECISIONS: dict[int, Precision] = {TensorProto.FLOAT16: "fp16", TensorProto.BFLOAT16: "bf16"}


def _quantizes_activations(node: Node) -> bool:
    if node.op == "com.microsoft::MatMulNBits":
        return bool(node.attrs.get("accuracy_level") == _INT8_ACCURACY)
    return bool("Q" in node.op and _QUANTIZERS.fullmatch(node.op) and not node.input(0).const)


def precision_of(model: Model) -> Precision:
    """The coarsest arithmetic that the model's activations pass through."""
    found: set[Precision] = set()
    dtypes = {value.info.type.tensor_type.elem_type for value in model.graph.inputs if value.info}
    for node in model.graph.walk():
        if node.op == "Cast" and isinstance(node.attrs.get("to"), int):
            dtypes.add(node.attrs["to"])
        elif _quantizes_activations(node):
            found.add("int8")
    found.update(precision for dtype, precision in _PRECISIONS.items() if dtype in dtypes)
    return coarsest("fp64" if dtypes & FLOATS == {TensorProto.DOUBLE} else "fp32", *found)
