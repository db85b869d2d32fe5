"""What a definition can ask about a call, and ONNX has no operator for. Each is called as `def.Name`."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np
from onnx import TensorProto

from onnxopt.graph import ABSENT, Array, Tensor, Value
from onnxopt.ops.definitions.emitter import Emitter, NotCovered
from onnxopt.ops.parameters import numbers

_MIDDLES: dict[int, int] = {TensorProto.UINT8: 128, TensorProto.UINT4: 8, TensorProto.INT4: 0}


def is_true(condition: Value, name: str) -> bool:
    """Whether a folded value is other than 0. An attribute that is left out is false."""
    if condition and not condition.const:
        raise NotCovered(f"{name} is only known at run time")
    return bool(condition.const and condition.const.array().all())


def _flag(emitter: Emitter, holds: object) -> Value:
    return emitter.constant(np.array([bool(holds)]))


def given(emitter: Emitter, x: Value) -> Value:
    """Whether an optional input or an attribute is there."""
    return _flag(emitter, x)


def has_output(emitter: Emitter, *, slot: int) -> Value:
    """Whether the call names an optional output."""
    outputs = emitter.call.outputs
    return _flag(emitter, slot < len(outputs) and outputs[slot].name != "")


def known(emitter: Emitter, condition: Value) -> Value:
    """Whether a condition is proven to hold in every run."""
    return _flag(emitter, condition.const and condition.const.array().all())


def require(emitter: Emitter, condition: Value, *, reason: str) -> Value:
    """Refuse the call unless a condition is proven. A function's requirements are checked before its results."""
    if not (condition.const and condition.const.array().all()):
        raise NotCovered(reason)
    return ABSENT


def element_type(emitter: Emitter, x: Value) -> Value:
    """The number that ONNX gives a value's element type."""
    if not x.dtype:
        raise NotCovered("an operand's element type is unknown")
    return emitter.literal(x.dtype)


def opset(emitter: Emitter) -> Value:
    return emitter.literal(emitter.builder.opset)


def stored_signed(emitter: Emitter, x: Value, *, bits: int) -> Value:
    """A constant's integers as int4 or int8, less half their range if they were unsigned. Absent if x is no constant.

    For int4 a byte holds two integers, the lower half first, so the last axis doubles.
    """
    reshape = x.made_by("Reshape")  # as tied weights are read
    stored = reshape.inputs[0].const if reshape else x.const
    if stored is None:
        return ABSENT
    *leading, last = numbers(x.shape)
    dtype: int = TensorProto.INT4 if bits == 4 else TensorProto.INT8
    if stored.dtype not in _MIDDLES:
        raise NotCovered("its weights are neither bytes nor integers of 4 bits")
    if stored.dtype == dtype and not reshape:
        return x

    splits_bytes = stored.dtype == TensorProto.UINT8 and dtype == TensorProto.INT4
    shape = (*leading, 2 * last if splits_bytes else last)
    key = (stored, dtype, shape)
    if key not in emitter.repacked:
        convert = _signed_halves if splits_bytes else functools.partial(_less, _MIDDLES[stored.dtype])
        emitter.repacked[key] = emitter.constant(Tensor.derived(shape, convert, stored, dtype=dtype))
    return emitter.repacked[key]


def _less(middle: int, integers: Array) -> Array:
    difference: Array = integers.astype(np.int16) - middle
    return difference.astype(np.int8)


def _signed_halves(packed: Array) -> Array:
    return _less(8, np.stack([packed & 0x0F, packed >> 4], axis=-1))


PRIMITIVES: dict[str, Callable[..., Value]] = {
    "ElementType": element_type,
    "Given": given,
    "HasOutput": has_output,
    "Known": known,
    "Opset": opset,
    "Require": require,
    "StoredSigned": stored_signed,
}
