"""What a Slice selects, once its indices are wrapped and clamped."""

from __future__ import annotations

import math
from typing import NamedTuple

from onnxopt.graph import Node, NotConstant, Type
from onnxopt.ops.parameters import listed, normalized, require
from onnxopt.symbolic import Dim, floor_divide, less_equal, maximum, minimum, unknown

FAR = (1 << 31) - 1
"""Exporters write this, or more, for "to the end". A dynamic dimension is taken to be no larger."""
_NO_TENSOR = 1 << 40  # elements


class SliceRange(NamedTuple):
    """The indices start, start + step, ... of one axis."""

    start: Dim
    length: Dim
    step: int


def _never_negative(dim: Dim, size: Dim) -> bool:
    """Whether dim >= 0 follows from the algebra, or from the fact that `size` is a size."""
    return bool(less_equal(0, dim) or less_equal(size, dim) or less_equal(size, dim * 2 + 1))


def _position(index: Dim, size: Dim, lowest: int, highest: Dim) -> Dim:
    """An index, counted from the end if it is negative, and then clamped."""
    if isinstance(index, int) and not isinstance(size, int) and abs(index) >= FAR:
        return highest if index > 0 else lowest if lowest == 0 and highest == size else minimum(lowest, highest)
    if not _never_negative(index, size):
        if less_equal(index, -1):
            index = index + size
        elif not less_equal(size, index + 1):  # else the index is negative only if the axis is empty
            index = index + size * minimum(maximum(-index, 0), 1)
        if not _never_negative(index - lowest, size):
            index = maximum(index, lowest)
    return index if _never_negative(highest - index, size) else minimum(index, highest)


def _select(size: Dim, start: Dim | None, end: Dim | None, step: Dim | None) -> SliceRange | None:
    if start is None or end is None or not isinstance(step, int):
        return None
    require(step, "a step is zero")
    if step > 0:
        first = _position(start, size, 0, size)
        span = _position(end, size, 0, size) - first
    elif end in (FAR, (1 << 63) - 1):  # ONNX Runtime runs to the front here, where the standard selects nothing
        return None
    else:
        first = _position(start, size, 0, size - 1)
        span = first - (-1 if isinstance(end, int) and end <= -FAR else _position(end, size, -1, size - 1))
    if not _never_negative(span, size):
        span = maximum(span, 0)
    return SliceRange(first, floor_divide(span + abs(step) - 1, abs(step)), step)


def _ranges(node: Node) -> dict[int, SliceRange | None]:
    shape, starts, ends = node.inputs[0].shape, listed(node, "starts", 1) or (), listed(node, "ends", 2) or ()
    axes = normalized(listed(node, "axes", 3) or range(len(starts)), len(shape))
    steps = listed(node, "steps", 4) or (1,) * len(starts)
    require(len(starts) == len(ends) == len(steps) == len(set(axes)) == len(axes), "the parameters do not match")
    # With the other axes that are known, an end may lie beyond any tensor that a machine can hold.
    known = [math.prod(d for at, d in enumerate(shape) if at != axis and isinstance(d, int)) for axis in axes]
    ends = tuple(
        max(end, FAR) if isinstance(end, int) and step == 1 and end * rest >= _NO_TENSOR else end
        for end, step, rest in zip(ends, steps, known, strict=True)
    )
    return {axis: _select(shape[axis], *rest) for axis, *rest in zip(axes, starts, ends, steps, strict=True)}


def slice_ranges(node: Node) -> dict[int, SliceRange]:
    """The range of each axis that a Slice does not provably keep whole, by ascending axis."""
    ranges, shape = {}, node.inputs[0].shape
    for axis, selected in sorted(_ranges(node).items()):
        if selected is None:
            raise NotConstant("Slice gets its range at run time")
        if selected.length != shape[axis] or (selected.step < 0 and selected.length not in (0, 1)):
            ranges[axis] = selected
    return ranges


def slice_type(node: Node) -> Type:
    shape = list(node.inputs[0].shape)
    for axis, selected in _ranges(node).items():
        shape[axis] = selected.length if selected else unknown()
    return Type(node.inputs[0].dtype, tuple(shape))
