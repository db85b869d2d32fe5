"""The nodes that ONNX Runtime's CPU provider has no kernel for, as of 1.22, the oldest version that is supported.

The CUDA provider needs no table of its own, since it leaves to the CPU provider what it lacks.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator

from onnxopt.analysis.availability import tensors_of, type_name
from onnxopt.graph import Node
from onnxopt.ops.normalization import COMPOSITE, NORMALIZATIONS

# The types that the CPU provider takes, where they are fewer than ONNX allows. It computes fp16 in fp32 where it must.
# A key may name several operators. "Clip-12" holds from opset 12 on.
_TYPES = {
    "Acos Acosh Asin Asinh Atan Atanh Cos Cosh Erf Sinh Tan": "fp16 fp32",
    "Elu Gelu HardSigmoid HardSwish LeakyRelu Mish PRelu Selu Softplus Softsign ThresholdedRelu": "fp16 fp32",
    "AveragePool Conv ConvTranspose GlobalAveragePool GlobalLpPool GlobalMaxPool LpPool MaxPool": "fp16 fp32",
    "GRU LSTM RNN": "fp16 fp32",
    "Clip Hardmax InstanceNormalization LRN Max Mean MeanVarianceNormalization Min": "fp16 fp32",
    "Gemm Max-8 Min-8 Relu SpaceToDepth DepthToSpace": "fp16 fp32 fp64",
    "DepthToSpace-11": "fp16 fp32 fp64 uint8",
    "MaxPool-8": "fp16 fp32 fp64 int8 uint8",
    "Relu-14": "fp16 fp32 fp64 int8 int32",
    "CumSum Einsum Pow TopK ReduceMax ReduceMin": "fp16 fp32 fp64 int32 int64",
    "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMean ReduceProd": "fp16 fp32 fp64 int32 int64",
    "ReduceSum ReduceSumSquare": "fp16 fp32 fp64 int32 int64",
    "ArgMax ArgMin ReduceMax-12 ReduceMin-12": "fp16 fp32 fp64 int8 int32 int64 uint8 bool",
    "Max-12 Min-12": "fp16 fp32 fp64 int32 int64 uint32 uint64",
    "Clip-12 Pad": "fp16 fp32 fp64 int8 int32 int64 uint8 uint32 uint64 bool",
    "Resize Upsample": "fp16 fp32 int8 int32 uint8",
    "NonZero": "fp16 fp32 int32 int64 uint8 bool",
    "Trilu": "fp16 fp32 fp64 int64 bool",
    "Tile": "fp16 fp32 fp64 int8 int16 int32 int64 uint8 uint16 uint32 uint64 bool string",
    "Where": "fp16 fp32 fp64 int32 int64 uint8 string",
    "BitShift": "uint8 uint32 uint64",
    "EyeLike": "fp32 fp64 int32 int64 uint64",
    "GlobalLpPool-22 LpNormalization-22": "",
}
_PLAIN_TYPES = "fp16 fp32 fp64 int8 int16 int32 int64 uint8 uint16 uint32 uint64 bool string"
# The other types it can only store, and these are the operators that take them.
_STORAGE = {
    "bf16": "Cast Concat Flatten Gather GatherElements GatherND Identity Reshape ScatterElements ScatterND Shape Slice"
    " Split Squeeze Transpose Unsqueeze",
    "float8e4m3fn float8e4m3fnuz float8e5m2 float8e5m2fnuz": "Cast DequantizeLinear Identity QuantizeLinear Transpose",
    "int4 uint4": "DequantizeLinear QuantizeLinear Transpose",
}


def cpu_gaps(node: Node, opset: int) -> Iterator[str]:
    """The gaps in ONNX Runtime's CPU provider."""
    for name in {type_name(value.dtype) for value in tensors_of(node)}:
        if not _handles(node.op, name):
            yield f"ONNX Runtime's CPU provider cannot compute in {name}"
    data = node.output if node.op in ("EyeLike", "Where") else node.input(0)  # whose type chooses the kernel
    if not data.dtype:
        return
    name, taken = type_name(data.dtype), _types_of(node.op, opset)
    if taken is not None and name not in taken and _handles(node.op, name):
        yield f"ONNX Runtime's CPU provider has no {name} {node.op}"
    is_reducing_scatter = node.op.startswith("Scatter") and node.attrs.get("reduction", "none") != "none"
    if is_reducing_scatter and name in ("fp16", "bf16", "bool", "string"):
        yield f"ONNX Runtime's CPU provider has no {name} {node.op} with a reduction"
    if _normalizes_one_element(node):
        yield "ONNX Runtime's CPU provider normalizes no single element"


def _normalizes_one_element(node: Node) -> bool:
    if node.op not in NORMALIZATIONS or not (shape := node.inputs[0].type.shape):
        return False
    sizes = (
        [shape[axis] for axis in node.attrs["axes"]] if node.op == COMPOSITE else shape[node.attrs.get("axis", -1) :]
    )
    return all(size == 1 for size in sizes)


@functools.cache
def _handles(op: str, name: str) -> bool:
    """Whether the type is one to compute in, or the operator is one that takes it for storage."""
    stores = any(name in names.split() and op in ops.split() for names, ops in _STORAGE.items())
    return stores or name in _PLAIN_TYPES.split()


@functools.cache
def _types_of(op: str, opset: int) -> list[str] | None:
    """The operator's row at an opset. None where the provider takes all that ONNX allows."""
    rows = {}
    for keys, names in _TYPES.items():
        for key in keys.split():
            listed, _, since = key.partition("-")
            if listed == op and int(since or 0) <= opset:
                rows[int(since or 0)] = names.split()
    return rows[max(rows)] if rows else None
