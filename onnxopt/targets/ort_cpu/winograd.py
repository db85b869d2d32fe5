"""Winograd's minimal filtering: a convolution with a fraction of the multiplications.

Four results of a 3-tap correlation read six inputs and take 12 multiplications. Evaluate both as polynomials at six
points (B and G), multiply point by point, and interpolate back (A): that takes 6. In two dimensions it is 36 for 144.
Each multiplication is a matrix product over the channels, so the transforms are cheap beside it where those are many:

    x [N, C, H, W]   Gather   [N, 36, tiles, C]   B @   [N, 36, tiles, C]   @ (G @ W)   [N, 36, tiles, F]
                     A @      [N, 16, tiles, F]   shuffle   y [N, F, H, W]

The runtime packs a batch of matrices on every run, which few tiles do not repay. Those are ordered [N, tiles, 36, C]
instead, and their products are one 1×1 Conv of 36 groups, whose weights are packed once.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from onnxopt.analysis.numerics import may_spread_nan
from onnxopt.graph import Array, Node, Value
from onnxopt.layout import Shuffle
from onnxopt.ops import conv_geometry
from onnxopt.ops.parameters import numbers
from onnxopt.passes.rules import Refusal, Rewrite, Rewriter, regrouping, rule
from onnxopt.passes.shape_nodes import computed
from onnxopt.passes.shuffles.chains import reshaped, shuffled, transposed
from onnxopt.symbolic import Dim, product

_POINTS = (0, 1, -1, 2, -2, 0.5, -0.5)  # with infinity; more points would cost more than one digit of fp32
_OUTPUTS = 4  # per tile, along each axis
_MOST_TAPS = len(_POINTS) + 2 - _OUTPUTS
_MOST_PRODUCTS = 36  # per tile
_LEAST_CHANNELS, _LEAST_TILES = 64, 12
_CHANNELS_PER_TILE = 3  # from here on, the tiles are few


class _Axis(NamedTuple):
    """Along one axis, a tile of results is a @ ((g @ taps) * (b @ x[start + offsets]))."""

    a: Array
    g: Array
    b: Array
    offsets: Array
    stride: int
    dilation: int
    """This many tiles interleave, and together cover one `span` of the result."""

    @property
    def span(self) -> int:
        return len(self.a) * self.dilation

    @staticmethod
    def of(taps: int, stride: int, dilation: int) -> _Axis:
        """Taps a stride apart are a plain correlation, so a long or strided kernel is a sum of short ones."""
        if taps == 1:
            return _Axis(np.eye(1), np.eye(1), np.eye(1), np.zeros(1, np.int64), stride, 1)
        phases = [np.arange(first, taps, stride) for first in range(min(stride, taps))]
        runs = [run for phase in phases for run in np.array_split(phase, math.ceil(len(phase) / _MOST_TAPS))]
        a, g, b = zip(*(_correlation(len(run)) for run in runs), strict=True)
        offsets = [run[0] + stride * np.arange(len(matrix)) for run, matrix in zip(runs, b, strict=True)]
        by_tap = np.vstack([matrix @ np.eye(taps)[run] for run, matrix in zip(runs, g, strict=True)])
        diagonal = np.block([[m if m is n else np.zeros((len(m), len(n))) for n in b] for m in b])
        return _Axis(np.hstack(a), by_tap, diagonal, np.concatenate(offsets) * dilation, stride, dilation)


def _correlation(taps: int) -> tuple[Array, Array, Array]:
    """(a, g, b) for unit strides, by evaluation and interpolation."""
    if taps == 1:
        return np.eye(_OUTPUTS), np.ones((_OUTPUTS, 1)), np.eye(_OUTPUTS)
    size = _OUTPUTS + taps - 1

    def evaluation(degree: int) -> Array:
        return np.vstack([np.vander(_POINTS[: size - 1], degree, increasing=True), np.eye(degree)[-1:]])

    return evaluation(_OUTPUTS).T, evaluation(taps), np.linalg.inv(evaluation(size)).T.round(12)


@dataclass(frozen=True)
class _Tiling:
    axes: Sequence[_Axis]
    counts: Sequence[Dim]
    """The spans along each axis."""
    pads: Sequence[int]
    """Before the first of them."""

    @property
    def grid(self) -> list[Dim]:
        return [dim for axis, count in zip(self.axes, self.counts, strict=True) for dim in (count, axis.dilation)]

    @property
    def tiles(self) -> Dim:
        return product(self.grid)

    def matrices(self) -> tuple[Array, Array, Array]:
        """(A, G, B) for all the axes at once."""
        by_kind = zip(*(axis[:3] for axis in self.axes), strict=True)
        a, g, b = (functools.reduce(np.kron, matrices).astype(np.float32) for matrices in by_kind)
        return a, g, b


def _pixels(rw: Rewriter, x: Value, tiling: _Tiling) -> tuple[Value, Value]:
    """The padded image as [batch, pixels, channels], and the pixels that the tiles read as [offsets, tiles]."""
    axes, counts, before = tiling.axes, tiling.counts, tiling.pads
    rank, (batch, channels, *lengths) = len(axes), x.shape
    padded = [
        (count - 1) * axis.span * axis.stride + axis.dilation + int(axis.offsets.max())
        for axis, count in zip(axes, counts, strict=True)
    ]
    after = [size - length - pad for size, length, pad in zip(padded, lengths, before, strict=True)]
    image = transposed(rw, x, 0, *range(2, x.rank), 1)
    if all(isinstance(pad, int) and pad <= 0 for pad in (*before, *after)):
        padded = lengths
    else:
        image = rw.op("Pad", image, computed(rw, (0, *before, 0, 0, *after, 0), x))
        image.type = image.type._replace(shape=(batch, *padded, channels))
    indices = None
    for at, (axis, count, size) in enumerate(zip(axes, counts, padded, strict=True)):
        rest = (1,) * 2 * (rank - 1 - at)
        steps = rw.op("Range", rw.ints(0), computed(rw, [count], x, scalar=True), rw.ints(1))
        steps.type = steps.type._replace(shape=(count,))
        starts = rw.op("Mul", reshaped(rw, steps, count, 1, *rest), rw.ints(axis.span * axis.stride))
        within = np.add.outer(axis.offsets, np.arange(axis.dilation))
        own = rw.op("Add", starts, rw.constant(within.reshape(-1, *(1,) * (rank + at), axis.dilation, *rest)))
        indices = rw.op("Add", rw.op("Mul", indices, computed(rw, [size], x)), own) if indices else own
    assert indices
    indices = reshaped(rw, indices, product(indices.shape[:rank]), product(indices.shape[rank:]))
    return reshaped(rw, image, batch, product(padded), channels), indices


def _interleaved(rw: Rewriter, y: Value, node: Node, tiling: _Tiling) -> Value:
    """From [batch, results of a tile, tiles, filters] to the Conv's result."""
    axes, counts = tiling.axes, tiling.counts
    rank, (batch, filters, *lengths) = len(axes), node.output.shape
    order = (0, *(a for at in range(rank) for a in (1 + rank + 2 * at, 1 + at, 2 + rank + 2 * at)), 1 + 3 * rank)
    steps = Shuffle.transpose((batch, *(len(axis.a) for axis in axes), *tiling.grid, filters), order).steps
    covered = [count * axis.span for axis, count in zip(axes, counts, strict=True)]
    y = shuffled(rw, y, Shuffle(y.shape, steps, (batch, *covered, filters)))
    if covered != lengths:
        ends = computed(rw, lengths, node.inputs[0])
        y = rw.op("Slice", y, rw.ints([0] * rank), ends, rw.ints(range(1, 1 + rank)))
        y.type = y.type._replace(shape=(batch, *lengths, filters))
    y = rw.op("Add", y, node.inputs[2]) if node.input(2) else y
    return transposed(rw, y, 0, rank + 1, *range(1, rank + 1))


@rule("Conv", enables=("shuffles",))
@regrouping
def winograd(node: Node, rw: Rewriter) -> Rewrite:
    """conv(x, W) -> A @ ((B @ tiles(x)) @ (G @ W)).

    G @ W is larger than W, so it is left for the runtime to fold when it loads the model.
    """
    block = rw.target.processor.block
    if not block or rw.opset < 11:
        return Refusal("it is only known to pay on x86-64, and needs opset 11")
    x, weight, geometry = node.inputs[0], node.inputs[1], conv_geometry(node)
    if not weight.const or x.dtype != TensorProto.FLOAT or geometry.pads is None or geometry.group != 1:
        return Refusal("it is no dense fp32 convolution with constant weights")
    filters, channels = numbers(weight.shape[:2])
    if min(filters, channels) < _LEAST_CHANNELS or min(max(geometry.strides), max(geometry.dilations)) > 1:
        return Refusal("it has few channels, or both strided and dilated")
    axes = list(map(_Axis.of, geometry.kernel, geometry.strides, geometry.dilations))
    points, taps = math.prod(len(axis.b) for axis in axes), math.prod(geometry.kernel)
    if points > _MOST_PRODUCTS or points >= taps * math.prod(len(axis.a) for axis in axes):
        return Refusal("its window has no cheaper form that stays accurate")
    counts = [(length + axis.span - 1) // axis.span for length, axis in zip(node.output.shape[2:], axes, strict=True)]
    tiling = _Tiling(axes, counts, geometry.pads[: len(axes)])
    tiles = rw.sizes.dim(tiling.tiles)
    if tiles < _LEAST_TILES:
        return Refusal("too few tiles share the larger weights")
    if may_spread_nan(x, max((len(axis.a) - 1) * axis.dilation for axis in axes)):
        return Refusal("its input may be NaN or infinite, which would spread over a tile")
    fills_blocks = not (filters % block or channels % block)
    has_few_tiles = tiles * _CHANNELS_PER_TILE <= min(filters, channels)
    multiply = _by_grouped_conv if fills_blocks and has_few_tiles else _by_batched_product
    return _interleaved(rw, multiply(rw, x, weight, tiling), node, tiling)


def _spectrum(rw: Rewriter, g: Array, weight: Value, order: tuple[int, int]) -> Value:
    """G @ W, as [points, the filters (0) and the channels (1) in that order]."""
    filters, channels = numbers(weight.shape[:2])
    taps = g.shape[1]
    steps = Shuffle.transpose((filters, channels, taps), (2, *order)).steps
    by_tap = Shuffle(weight.shape, steps, (taps, channels * filters))
    return rw.op("MatMul", rw.constant(g), shuffled(rw, weight, by_tap))


def _by_batched_product(rw: Rewriter, x: Value, weight: Value, tiling: _Tiling) -> Value:
    """The results, as [batch, results of a tile, tiles, filters]."""
    (a, g, b), batch, tiles = tiling.matrices(), x.shape[0], tiling.tiles
    points, (filters, channels) = len(g), weight.shape[:2]

    def mixed(matrix: Array, value: Value) -> Value:
        width = value.shape[-1]
        result = rw.op("MatMul", rw.constant(matrix), reshaped(rw, value, batch, points, tiles * width))
        return reshaped(rw, result, batch, len(matrix), tiles, width)

    spectrum = reshaped(rw, _spectrum(rw, g, weight, (1, 0)), points, channels, filters)
    data = mixed(b, rw.op("Gather", *_pixels(rw, x, tiling), axis=1))
    return mixed(a, rw.op("MatMul", data, spectrum))


def _by_grouped_conv(rw: Rewriter, x: Value, weight: Value, tiling: _Tiling) -> Value:
    """The same as `_by_batched_product`."""
    (a, g, b), batch, tiles = tiling.matrices(), x.shape[0], tiling.tiles
    points, (filters, channels) = len(g), weight.shape[:2]
    kernel = reshaped(rw, _spectrum(rw, g, weight, (0, 1)), points * filters, channels, 1, 1)
    pixels, indices = _pixels(rw, x, tiling)
    data = rw.op("MatMul", rw.constant(b), rw.op("Gather", pixels, transposed(rw, indices, 1, 0), axis=1))
    # Each image would load the weights again, so a batch of fixed size becomes the rows of one.
    images_and_rows = (1, batch) if isinstance(batch, int) and batch else (batch, 1)
    image = transposed(rw, reshaped(rw, data, *images_and_rows, tiles, points * channels), 0, 3, 1, 2)
    products = transposed(rw, rw.op("Conv", image, kernel, group=points), 0, 2, 3, 1)
    results = rw.op("MatMul", rw.constant(a), reshaped(rw, products, batch, tiles, points, filters))
    return transposed(rw, results, 0, 2, 1, 3)
