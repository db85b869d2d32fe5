"""Cutting a value into parts, and joining parts."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from onnxopt.graph import Array, NotConstant, Tensor, Value
from onnxopt.passes.rules import Rewriter
from onnxopt.passes.shape_nodes import materialize
from onnxopt.symbolic import Dim


def split(rw: Rewriter, x: Value, axis: int, sizes: Sequence[Dim]) -> Sequence[Value]:
    """x in parts of these sizes. A constant is cut now."""
    if len(sizes) == 1:
        return [x]
    known = [size for size in sizes if isinstance(size, int)]
    if len(known) == len(sizes) and x.const:
        starts = itertools.accumulate(known, initial=0)
        return [rw.constant(_part(x.const, axis, start, size)) for start, size in zip(starts, known, strict=False)]
    lengths: Value | list[int] | None = known
    if len(known) < len(sizes):
        is_even = len(set(sizes)) == 1
        lengths = None if is_even or rw.opset < 13 else materialize(rw, sizes, [x])
        if lengths is None and not is_even:
            raise NotConstant("the sizes of the parts cannot be computed")
    return rw.node("Split", [x], len(sizes), {"axis": axis, "split": lengths}).outputs


def _part(tensor: Tensor, axis: int, start: int, size: int) -> Tensor:
    def cut(array: Array) -> Array:
        return np.take(array, range(start, start + size), axis)

    return Tensor.derived((*tensor.shape[:axis], size, *tensor.shape[axis + 1 :]), cut, tensor)


def concat(rw: Rewriter, parts: Sequence[Value], axis: int) -> Value:
    return parts[0] if len(parts) == 1 else rw.op("Concat", *parts, axis=axis)


def sizes_along(values: Sequence[Value], axis: int) -> list[Dim]:
    return [value.shape[axis] for value in values]
