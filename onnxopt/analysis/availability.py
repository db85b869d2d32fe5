"""Whether the runtimes have a kernel for a node, given its operator, opset, element types and attributes.

A valid node may still not run: ONNX allows a Where on booleans, and ONNX Runtime has none. Every rewrite and mixed
precision ask here first. The answers are data, and not the installed runtime's, so that a model is optimized to the
same bytes everywhere. They describe ONNX Runtime 1.22, the oldest that is supported, and TensorRT-RTX 1.7. The CUDA
provider needs no column, since it leaves to the CPU provider what it lacks.

An answer is a set of *gaps*, each a sentence. A model may come with gaps, if it is meant for one runtime only, so what
counts is whether an edit opens a gap that the nodes it replaces did not have.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from onnx import TensorProto

from onnxopt.graph import Node, Value, schema
from onnxopt.ops.normalization import COMPOSITE, NORMALIZATIONS

Runtime: TypeAlias = Callable[[Node, int], Iterator[str]]
"""Gives the gaps of a node at an opset."""

_SHORT_NAMES = {"float": "fp32", "double": "fp64", "float16": "fp16", "bfloat16": "bf16"}

# The types that the CPU provider takes, where they are fewer than ONNX allows. It computes fp16 in fp32 where it must.
# A key may name several operators. "Clip-12" holds from opset 12 on.
_CPU_TYPES = {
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
_CPU_PLAIN_TYPES = "fp16 fp32 fp64 int8 int16 int32 int64 uint8 uint16 uint32 uint64 bool string"
# The other types it can only store, and these are the operators that take them.
_CPU_STORAGE = {
    "bf16": "Cast Concat Flatten Gather GatherElements GatherND Identity Reshape ScatterElements ScatterND Shape Slice"
    " Split Squeeze Transpose Unsqueeze",
    "float8e4m3fn float8e4m3fnuz float8e5m2 float8e5m2fnuz": "Cast DequantizeLinear Identity QuantizeLinear Transpose",
    "int4 uint4": "DequantizeLinear QuantizeLinear Transpose",
}


def gaps(node: Node, opset: int, runtimes: Sequence[Runtime]) -> set[str]:
    """Why the node is not valid at this opset, or would not run on all these runtimes. Empty if it would."""
    return {gap for runtime in (_standard, *runtimes) for gap in runtime(node, opset)}


def _standard(node: Node, opset: int) -> Iterator[str]:
    if node.op.startswith("onnxopt::"):  # a composite, which is spelled out at the end
        return
    formals = _formal_types(node.op, opset)
    for values, allowed in zip((node.inputs, node.outputs), formals, strict=True):
        for slot, value in enumerate(values):
            last = len(allowed) - 1  # which may be variadic
            if value.dtype and (not allowed or _name(value.dtype) not in allowed[min(slot, last)]):
                yield f"{node.op} has no {_name(value.dtype)} form at opset {opset}"


def cpu_provider(node: Node, opset: int) -> Iterator[str]:
    """The gaps in ONNX Runtime's CPU provider."""
    for name in {_name(value.dtype) for value in _values(node)}:
        if not _cpu_handles(node.op, name):
            yield f"ONNX Runtime's CPU provider cannot compute in {name}"
    data = node.output if node.op in ("EyeLike", "Where") else node.input(0)  # whose type chooses the kernel
    if not data.dtype:
        return
    name, taken = _name(data.dtype), _cpu_types(node.op, opset)
    if taken is not None and name not in taken and _cpu_handles(node.op, name):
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


def _values(node: Node) -> list[Value]:
    return [value for value in (*node.inputs, *node.outputs) if value.dtype]


@functools.cache
def _name(dtype: int) -> str:
    name = TensorProto.DataType.Name(dtype).lower()
    return _SHORT_NAMES.get(name, name)


@functools.cache
def _formal_types(op: str, opset: int) -> tuple[list[set[str]], list[set[str]]]:
    """The types that ONNX allows for each input, and for each output. None at all if the opset lacks the operator."""
    if (definition := schema(op, opset)) is None:
        return [], []

    def names(spellings: set[str]) -> set[str]:
        bare = (spelling.removeprefix("tensor(").removesuffix(")") for spelling in spellings)
        return {_SHORT_NAMES.get(name, name) for name in bare}

    return [names(formal.types) for formal in definition.inputs], [names(formal.types) for formal in definition.outputs]


@functools.cache
def _cpu_handles(op: str, type_name: str) -> bool:
    """Whether the type is one to compute in, or the operator is one that takes it for storage."""
    stores = any(type_name in names.split() and op in ops.split() for names, ops in _CPU_STORAGE.items())
    return stores or type_name in _CPU_PLAIN_TYPES.split()


@functools.cache
def _cpu_types(op: str, opset: int) -> list[str] | None:
    """The operator's row at an opset. None where the provider takes all that ONNX allows."""
    rows = {}
    for keys, names in _CPU_TYPES.items():
        for key in keys.split():
            listed, _, since = key.partition("-")
            if listed == op and int(since or 0) <= opset:
                rows[int(since or 0)] = names.split()
    return rows[max(rows)] if rows else None
