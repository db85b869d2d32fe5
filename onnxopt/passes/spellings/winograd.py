"""Winograd's minimal filtering: a wide convolution with a fraction of the multiplications."""

from __future__ import annotations

import functools
import math

import numpy as np
from onnx import TensorProto

from onnxopt.graph import Array, Node, Value
from onnxopt.layout import Shuffle
from onnxopt.ops import conv_geometry
from onnxopt.ops.parameters import numbers
from onnxopt.passes.rules import Refusal, Rewrite, Rewriter, rule
from onnxopt.passes.shuffles.chains import reshaped, shuffled, transposed

_POINTS = (0, 1, -1, 2, -2, 0.5, -0.5)  # with infinity; more points would cost more than one digit of fp32
_OUTPUTS = 4  # per tile, along each axis
_LEAST_CHANNELS = 64


def _transforms(taps: int) -> tuple[Array, Array, Array]:
    """(A, G, B) such that correlating d with g gives A @ ((G @ g) * (B @ d)), by evaluation and interpolation."""
    if taps == 1:
        return np.eye(1), np.eye(1), np.eye(1)
    size = _OUTPUTS + taps - 1

    def evaluation(degree: int) -> Array:
        return np.vstack([np.vander(_POINTS[: size - 1], degree, increasing=True), np.eye(degree)[-1:]])

    return evaluation(_OUTPUTS).T, evaluation(taps), np.linalg.inv(evaluation(size)).T.round(12)


@rule("Conv", enables=("shuffles",))
def winograd(node: Node, rw: Rewriter) -> Rewrite:
    """conv(x, W) -> A @ ((B @ tiles(x)) @ (G @ W)), for unit strides and 3 to 5 taps.

    G @ W is larger than W, so it is left for the runtime to fold when it loads the model.
    """
    if rw.target != "ort-cpu":
        return Refusal("GPU libraries choose their own algorithm")
    x, weight, geometry = node.inputs[0], node.inputs[1], conv_geometry(node)
    if not weight.const or x.dtype != TensorProto.FLOAT or node.output.rank not in (3, 4) or geometry.pads is None:
        return Refusal("it is no fp32 convolution with constant weights")
    kernel, (filters, channels) = geometry.kernel, numbers(weight.shape[:2])
    if {geometry.group, *geometry.strides, *geometry.dilations} != {1} or {*kernel} - {1} not in ({3}, {4}, {5}):
        return Refusal("its window has no cheaper form")
    if min(filters, channels) < _LEAST_CHANNELS or math.prod(kernel) > 9:
        return Refusal("it is too narrow, or its window too large to stay accurate")
    batch, rank, lengths = x.shape[0], len(kernel), numbers(node.output.shape[2:])
    steps = [1 if taps == 1 else _OUTPUTS for taps in kernel]
    counts = [math.ceil(length / step) for length, step in zip(lengths, steps, strict=True)]
    covered = [count * step for count, step in zip(counts, steps, strict=True)]
    padded = [length + taps - 1 for length, taps in zip(covered, kernel, strict=True)]
    a, g, b = (functools.reduce(np.kron, m).astype(np.float32) for m in zip(*map(_transforms, kernel), strict=True))
    points, tiles = len(b), math.prod(counts)

    def mixed(matrix: Array, value: Value, width: int) -> Value:
        return rw.op("MatMul", rw.constant(matrix), reshaped(rw, value, batch, points, tiles * width))

    before = geometry.pads[:rank]
    after = [size - dim - pad for size, dim, pad in zip(padded, numbers(x.shape[2:]), before, strict=True)]
    image = transposed(rw, x, 0, *range(2, x.rank), 1)
    if any((*before, *after)):
        image = rw.op("Pad", image, pads=(0, *before, 0, 0, *after, 0))
    windows = np.lib.stride_tricks.sliding_window_view(
        np.arange(math.prod(padded), dtype=np.int32).reshape(padded),
        [s + k - 1 for s, k in zip(steps, kernel, strict=True)],
    )[tuple(slice(None, None, step) for step in steps)]
    rows = reshaped(rw, image, batch, math.prod(padded), channels)
    gathered = rw.op("Gather", rows, rw.constant(windows.reshape(tiles, points).T.reshape(-1)), axis=1)
    by_tap = Shuffle.transpose((filters, channels, math.prod(kernel)), (2, 1, 0))
    taps = shuffled(rw, weight, Shuffle(weight.shape, by_tap.steps, (math.prod(kernel), channels * filters)))
    spectrum = reshaped(rw, rw.op("MatMul", rw.constant(g), taps), points, channels, filters)
    products = rw.op("MatMul", reshaped(rw, mixed(b, gathered, channels), batch, points, tiles, channels), spectrum)
    y = mixed(a, products, filters)
    order = (0, *(axis for i in range(rank) for axis in (1 + rank + i, 1 + i)), 1 + 2 * rank)
    woven = Shuffle.transpose((batch, *steps, *counts, filters), order)
    y = shuffled(rw, y, Shuffle(y.shape, woven.steps, (batch, *covered, filters)))
    if list(lengths) != covered:
        y = rw.op("Slice", y, starts=[0] * rank, ends=lengths, axes=range(1, 1 + rank))
    y = rw.op("Add", y, node.inputs[2]) if node.input(2) else y
    return transposed(rw, y, 0, x.rank - 1, *range(1, x.rank - 1))
