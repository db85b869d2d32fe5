"""Arithmetic in the integer types that TensorRT lacks, done in wider ones."""

from __future__ import annotations

import numpy as np
from onnx import TensorProto, helper

from onnxopt.analysis.numerics import rounds
from onnxopt.graph import Node, Tensor, Value
from onnxopt.graph.types import FLOATS
from onnxopt.ops import operator
from onnxopt.passes.rules import Refusal, Rewrite, Rewriter, rule
from onnxopt.targets.tensorrt.legalize.quantized import EIGHT_BITS
from onnxopt.targets.tensorrt.limits.limits import NARROW_INTEGERS

_NARROW = NARROW_INTEGERS | {TensorProto.INT8}
"""TensorRT reads an int8 tensor as a quantized one."""
_WRAPPING = ("Abs", "Add", "Cast", "Mul", "Neg", "Sub")
_CLOSED = (
    "ArgMax", "ArgMin", "Clip", "Div", "Equal", "GatherElements", "GatherND", "Greater", "GreaterOrEqual", "Less",
    "LessOrEqual", "Max", "Min", "Mod", "Pad", "ReduceMax", "ReduceMin", "Shape", "Size", "TopK", "Where",
)  # fmt: skip
_SCATTERS = ("ScatterElements", "ScatterND")
_PICKS_OF_FLOATS = ("DepthToSpace", "MaxPool", "Resize", "SpaceToDepth", "Upsample")
"""These take no wide integers, but floats, which hold every integer of eight bits."""


class _Exact(set[Node]):
    """The casts, made here, of a wide tensor whose elements all fit the narrow type."""


def _wide_type(dtype: int) -> int:
    return TensorProto.INT64 if dtype == TensorProto.UINT32 else TensorProto.INT32


def _widened(rw: Rewriter, value: Value) -> Value:
    """A value in a wide type, made without its narrow form wherever that comes from a Cast."""
    if value.dtype not in _NARROW:
        return value
    dtype = _wide_type(value.dtype)
    if value.const:
        return rw.constant(Tensor.derived(value.const.shape, np.asarray, value.const, dtype=dtype))
    if not (cast := value.made_by("Cast")):
        return rw.op("Cast", value, to=dtype)
    source = cast.inputs[0]
    is_in_range = source.dtype in FLOATS or source.dtype == TensorProto.BOOL  # beyond it, a float has no defined result
    if is_in_range or cast in rw.memo(_Exact):
        return rw.op("Cast", source, to=dtype)
    return _wrapped(rw, rw.op("Cast", _widened(rw, source), to=TensorProto.INT64), value.dtype)


def _narrowed(rw: Rewriter, value: Value, dtype: int) -> Value:
    cast = rw.node("Cast", [value], 1, {"to": dtype})
    rw.memo(_Exact).add(cast)
    return cast.output


def _wrapped(rw: Rewriter, value: Value, dtype: int) -> Value:
    """A 64-bit integer modulo the range of a narrow type."""
    limits = np.iinfo(helper.tensor_dtype_to_np_dtype(dtype))
    least, count = rw.ints(int(limits.min)), rw.ints(int(limits.max) - int(limits.min) + 1)
    value = rw.op("Add", rw.op("Mod", rw.op("Sub", value, least), count), least)
    return rw.op("Cast", value, to=_wide_type(dtype))


def _cast(node: Node, rw: Rewriter) -> Rewrite:
    source, dtype = node.inputs[0], node.output.dtype
    if source.dtype not in _NARROW or not source.made_by("Cast"):
        return Refusal("it is the boundary")
    if dtype in _NARROW:
        return _narrowed(rw, _widened(rw, node.output), dtype)
    return rw.like(node, _widened(rw, source)).output


def _can_widen(node: Node) -> bool:
    if node.op in _PICKS_OF_FLOATS:
        return node.output.dtype in EIGHT_BITS and not rounds(node)
    if node.op in _SCATTERS:
        return bool(node.attrs.get("reduction", "none") == "none")
    return node.op in _WRAPPING or node.op in _CLOSED or (operator(node).only_moves and node.op != "ConstantOfShape")


@rule()
def widen(node: Node, rw: Rewriter) -> Rewrite:
    """f(x) in 8 or 16 bits or in uint32 -> f(x) in a wider type, wrapped around as the narrow one would."""
    narrow = [value for value in (*node.inputs, *node.outputs) if value.dtype in _NARROW]
    if not narrow or not _can_widen(node) or not rw.has("Mod"):
        return Refusal("it has no narrow integers, or no wide form")
    if node.op == "Cast":
        return _cast(node, rw)
    if all(value.const and value.dtype in EIGHT_BITS for value in narrow if value.producer is not node):
        return Refusal("it reads only weights, which stay in eight bits")
    if any(value.made_by("QuantizeLinear") for value in narrow) or any(
        reader.op == "DequantizeLinear" for value in node.outputs for reader in value.consumers
    ):
        return Refusal("it belongs to a quantized group")
    operands = [_widened(rw, value) for value in node.inputs]
    if node.op in _WRAPPING:
        exact = rw.op(node.op, *(rw.op("Cast", value, to=TensorProto.INT64) for value in operands))
        return _narrowed(rw, _wrapped(rw, exact, node.output.dtype), node.output.dtype)
    if node.op in _PICKS_OF_FLOATS:
        operands[0] = rw.op("Cast", operands[0], to=TensorProto.FLOAT)
    return {
        old: _narrowed(rw, rw.op("Cast", new, to=_wide_type(old.dtype)), old.dtype) if old.dtype in _NARROW else new
        for old, new in zip(node.outputs, rw.like(node, *operands).outputs, strict=True)
    }
