"""Which values hold one number everywhere, whatever their shape, as a mask does that was built to hide nothing.

    (1 - cast(ones(B, S))) * -1e9          0 everywhere
    range(0, past + 1) <= past             true everywhere

The first follows by folding each operator on single elements, and the second from the bounds of integers.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from onnx import TensorProto, helper

from onnxopt.analysis.loops import number_in
from onnxopt.graph import Array, Node, Value
from onnxopt.ops import Family, operator
from onnxopt.ops.crossing import SHUFFLE_OPS
from onnxopt.symbolic import Dim, less_equal

_PICK_FROM_FIRST = (*SHUFFLE_OPS, "Expand", "Tile", "Slice", "Gather", "GatherND", "Identity")
_DEPTH = 16
_MOST_ELEMENTS = 1 << 22  # of a constant that is read


class _Bounds(NamedTuple):
    least: Dim
    greatest: Dim


def sole_element(value: Value, depth: int = _DEPTH) -> Array | None:
    """The scalar that every element of a value equals, if that can be proven."""
    if value.const:
        if not 0 < value.const.size <= _MOST_ELEMENTS:
            return None
        array = value.const.array().reshape(-1)
        return array[:1].reshape(()) if (array == array[0]).all() else None
    node = value.producer
    if node is None or not depth:
        return None
    if node.op == "ConstantOfShape":
        fill = node.attrs.get("value")
        return fill.array().reshape(()) if fill else np.zeros((), np.float32)
    if node.op in _PICK_FROM_FIRST:
        return sole_element(node.inputs[0], depth - 1)
    if node.op == "Where":
        condition = sole_element(node.inputs[0], depth - 1)
        return None if condition is None else sole_element(node.inputs[1 if condition else 2], depth - 1)
    if node.op in _ORDERS and (truth := _decided(node)) is not None:
        return np.array(truth)
    return _folded(node, depth - 1)


def _folded(node: Node, depth: int) -> Array | None:
    row = operator(node)
    if row.family not in (Family.UNARY, Family.BROADCAST) or row.fold is None:
        return None
    operands = []
    for value in node.inputs:
        if (element := sole_element(value, depth)) is None:
            return None
        operands.append(element)
    with np.errstate(all="ignore"):
        return np.asarray(row.fold(node, operands)).astype(helper.tensor_dtype_to_np_dtype(node.output.dtype))


_ORDERS = {"Less": (0, 1), "LessOrEqual": (0, 0), "Greater": (1, 1), "GreaterOrEqual": (1, 0)}
"""For each comparison, the slot of the lesser operand, and by how much it must be less."""


def _decided(comparison: Node) -> bool | None:
    slot, margin = _ORDERS[comparison.op]
    lesser, greater = _bounds(comparison.inputs[slot]), _bounds(comparison.inputs[1 - slot])
    if lesser is None or greater is None:
        return None
    if less_equal(lesser.greatest + margin, greater.least):
        return True
    return False if less_equal(greater.greatest + 1, lesser.least + margin) else None


def _bounds(value: Value, depth: int = _DEPTH) -> _Bounds | None:
    """Of the elements of an int64 tensor, if it has any."""
    if value.dtype != TensorProto.INT64 or not depth:
        return None
    if (number := number_in(value)) is not None:
        return _Bounds(number, number)
    if value.const and value.const.size:
        return _Bounds(int(value.const.array().min()), int(value.const.array().max()))
    if node := value.made_by(*_PICK_FROM_FIRST):
        return _bounds(node.inputs[0], depth - 1)
    if node := value.made_by("Range"):
        start, limit, step = map(number_in, node.inputs)
        return _Bounds(start, limit - 1) if start is not None and limit is not None and step == 1 else None
    if node := value.made_by("Add"):
        a, b = (_bounds(operand, depth // 2) for operand in node.inputs)
        return _Bounds(a.least + b.least, a.greatest + b.greatest) if a and b else None
    return None
