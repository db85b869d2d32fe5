"""The inputs whose numbers become sizes, such as an image's height and width. Random numbers would be no sizes."""

from __future__ import annotations

import enum

import numpy as np

from onnxopt.graph import Node, Value

_MOST_ELEMENTS = 5  # along the last axis: a scale for each axis of a volume
_MOST_STEPS = 200
_LARGEST_FACTOR = 4  # a number that the model multiplies by more is a share, and no size
_CARRIERS = (
    *("Cast", "CastLike", "Expand", "Flatten", "Gather", "Identity", "Reshape", "Slice", "Split", "Squeeze"),
    *("Transpose", "Unsqueeze", "Abs", "Ceil", "Floor", "Reciprocal", "Round", "Sqrt", "ReduceMax", "ReduceMin"),
)
"""The operators that hand on their first operand, more or less."""
_COMBINERS = ("Add", "Clip", "Concat", "Div", "Max", "Min", "Mul", "Sub", "Where")


class SizeUse(enum.IntEnum):
    """What an input's numbers are to a size. Of several uses, the earliest here decides."""

    BOUNDS = enum.auto()
    """Where a crop or a range starts, and perhaps where it ends."""
    SIZE = enum.auto()
    FACTOR = enum.auto()
    """What a size is multiplied or divided by."""


_OPERANDS: dict[tuple[str, int], SizeUse] = {
    **dict.fromkeys([("Slice", 1), ("Range", 0)], SizeUse.BOUNDS),
    **dict.fromkeys([("Slice", 2), ("Range", 1), ("Resize", 3), ("Reshape", 1), ("Expand", 1)], SizeUse.SIZE),
    **dict.fromkeys([("ConstantOfShape", 0), ("AffineGrid", 1), ("CenterCropPad", 1), ("Col2Im", 1)], SizeUse.SIZE),
    **dict.fromkeys([("Resize", 2), ("Upsample", 1), ("Range", 2)], SizeUse.FACTOR),
    **dict.fromkeys(
        [("Tile", 1), ("Pad", 1), ("TopK", 1), ("OneHot", 1), ("Loop", 0)], SizeUse.FACTOR
    ),  # a few will do
}


def size_use(value: Value, shape: tuple[int | str, ...] | None, is_float: bool) -> SizeUse | None:
    """How a short input decides some tensor's size, if it does. Integers count only as the sizes of a Resize."""
    if shape is None or len(shape) > 2 or not all(isinstance(n, int) and n <= _MOST_ELEMENTS for n in shape[-1:]):
        return None
    uses: set[SizeUse] = set()
    paths = [(value, False)]
    for carrier, is_factor in paths:
        for node, slot in carrier.uses:
            operand = ("Upsample", 1) if node.op == "Resize" and len(node.inputs) == 2 else (node.op, slot)
            if operand in _OPERANDS and (slot or node.op != "Resize"):
                if is_float or (operand == ("Resize", 3) and shape[-1:] in ((), (1,), (2,))):
                    uses.add(SizeUse.FACTOR if is_factor else _OPERANDS[operand])
            elif node.op in _COMBINERS or (node.op in _CARRIERS and slot == 0):
                onward = [(result, is_factor or _scales(node, slot)) for result in node.outputs]
                paths += [path for path in onward if path not in paths and len(paths) < _MOST_STEPS]
    return min(uses, default=None)


def _scales(node: Node, slot: int) -> bool:
    """Whether this operand is what the other, a size, is multiplied or divided by."""
    if node.op == "Reciprocal" or (node.op == "Div" and slot == 1):
        return True
    if node.op != "Mul":
        return False
    other = node.inputs[1 - slot].const
    return other is None or other.size > _MOST_ELEMENTS or bool(np.any(other.array() > _LARGEST_FACTOR))
