"""Where a view's elements lie in memory: the distance, in elements, between neighbours along each axis."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

from onnxopt.symbolic import Dim, Shape, divide_exactly

Strides = tuple[Dim, ...]


@functools.lru_cache(maxsize=1 << 12)
def contiguous(shape: Shape) -> Strides:
    strides: list[Dim] = []
    stride: Dim = 1
    for dim in reversed(shape):
        strides.append(stride)
        stride = stride * dim
    return tuple(reversed(strides))


def is_contiguous(shape: Shape, strides: Strides) -> bool:
    return all(dim == 1 or a == b for dim, a, b in zip(shape, strides, contiguous(shape), strict=True))


def transposed(strides: Strides, perm: Sequence[int]) -> Strides:
    return tuple(strides[axis] for axis in perm)


def sliced(strides: Strides, steps: Mapping[int, int]) -> Strides:
    return tuple(stride * steps.get(axis, 1) for axis, stride in enumerate(strides))


def expanded(shape: Shape, strides: Strides, target: Shape) -> Strides | None:
    """None where it is only known at run time whether an axis is broadcast."""
    added = len(target) - len(shape)
    if any(dim not in (1, wanted) for dim, wanted in zip(shape, target[added:], strict=True)):
        return None
    return (0,) * added + tuple(0 if dim == 1 else stride for dim, stride in zip(shape, strides, strict=True))


@functools.lru_cache(maxsize=1 << 12)
def reshaped(shape: Shape, strides: Strides, target: Shape) -> Strides | None:
    """None if the reshape needs a copy, because axes that it merges are not evenly spaced."""
    if is_contiguous(shape, strides):
        return contiguous(target)
    runs: list[tuple[Dim, Dim]] = []  # the size and the stride of each run of axes that acts as one
    for dim, stride in zip(shape, strides, strict=True):
        if runs and runs[-1][1] == dim * stride:
            runs[-1] = (runs[-1][0] * dim, stride)
        elif dim != 1:
            runs.append((dim, stride))
    result: list[Dim] = []
    for dim in reversed(target):
        if dim == 1:
            result.append(1)
            continue
        if not runs or (rest := divide_exactly(runs[-1][0], dim)) is None:
            return None
        result.append(stride := runs.pop()[1])
        if rest != 1:
            runs.append((rest, stride * dim))
    return tuple(reversed(result))
