"""Operators that make coordinates or sample an image at them, decomposed into standard operators."""

from __future__ import annotations

import math

import numpy as np
from onnx import TensorProto

from onnxopt.graph import Node, NotConstant, Value, numpy_dtype
from onnxopt.ops import conv_geometry
from onnxopt.ops.parameters import numbers
from onnxopt.passes.rules import Refusal, Rewrite, Rewriter
from onnxopt.targets.tensorrt.legalize.rules import computed_in_fp32, legalizer
from onnxopt.targets.tensorrt.legalize.tensors import chained, count_up_to, scalar_length

FLOAT, INT64 = TensorProto.FLOAT, TensorProto.INT64
MAX_SAMPLED = 1 << 28
"""The most elements that a RoiAlign may sample at the example sizes. Beyond this it is better run outside TensorRT."""


def _entry(rw: Rewriter, x: Value, index: int, axis: int = 0) -> Value:
    return rw.op("Gather", x, rw.ints(index), axis=axis)


def _count(rw: Rewriter, size: Value, dtype: int) -> Value:
    """0, 1, ..., size − 1, as floats."""
    return rw.op("Cast", count_up_to(rw, size), to=dtype)


def _normalized(rw: Rewriter, places: Value, size: Value, align_corners: bool = False) -> Value:
    """Places counted in pixels, as coordinates from −1 to 1."""
    one, length = rw.scalar(1, places.dtype), rw.op("Cast", size, to=places.dtype)
    doubled = rw.op("Add", places, places)
    if align_corners:  # counted from the last, which is where ONNX Runtime puts a single pixel
        last = rw.op("Sub", length, one)
        from_last = rw.op("Sub", doubled, rw.op("Add", last, last))
        return rw.op("Add", rw.op("Div", from_last, rw.op("Max", last, one)), one)
    return rw.op("Sub", rw.op("Div", rw.op("Add", doubled, one), length), one)


@legalizer("AffineGrid")
@computed_in_fp32
def affine_grid(node: Node, rw: Rewriter) -> Rewrite:
    """AffineGrid(θ) -> θ[..., 0] x + θ[..., 1] y + ... + θ[..., −1], broadcast over the coordinates of each axis."""
    theta, sizes = node.inputs
    count = numbers(sizes.shape)[0] - 2
    columns = rw.op("Unsqueeze", theta, axes=range(1, 1 + count))
    grid = _entry(rw, columns, count, axis=-1)
    for column in range(count):  # the first is for the innermost axis
        size = _entry(rw, sizes, 1 + count - column)
        coordinates = _normalized(rw, _count(rw, size, theta.dtype), size, bool(node.attrs.get("align_corners")))
        along = rw.op("Unsqueeze", coordinates, axes=range(1, column + 2))
        grid = rw.op("Add", grid, rw.op("Mul", _entry(rw, columns, column, axis=-1), along))
    return grid


def _deformed_coordinates(rw: Rewriter, node: Node, offsets: Value, axis: int) -> Value:
    """[batch and offset group, tap, row, column]: where a DeformConv samples along one axis of the image."""
    x, window = node.inputs[0], conv_geometry(node)
    dtype = numpy_dtype(x.dtype)
    taps = np.indices(window.kernel)[axis].reshape(-1, 1, 1) * window.dilations[axis] - (window.pads or (0, 0))[axis]
    steps = _count(rw, scalar_length(rw, node.inputs[2], 2 + axis), x.dtype)
    strided = rw.op("Unsqueeze", rw.op("Mul", steps, rw.scalar(window.strides[axis], x.dtype)), axes=[1 - axis])
    places = rw.op("Add", rw.op("Add", strided, rw.constant(taps.astype(dtype))), _entry(rw, offsets, axis, axis=2))
    return _normalized(rw, places, scalar_length(rw, x, 2 + axis))


def _regrouped(rw: Rewriter, x: Value, *leading: Value | int, like: Value) -> Value:
    """x with these leading sizes, and then the last two of `like`."""
    sizes = [rw.ints([size]) if isinstance(size, int) else size for size in leading]
    return rw.op("Reshape", x, rw.op("Concat", *sizes, rw.op("Shape", like, start=-2), axis=0), allowzero=1)


def _deformed_samples(rw: Rewriter, node: Node) -> Value:
    """What a DeformConv's filters meet, in the order of batch, channel, tap, row and column."""
    x, offsets, mask = node.inputs[0], node.inputs[2], node.input(4)
    (channels,), groups = numbers(x.shape[1:2]), node.attrs.get("offset_group", 1)
    taps, batch = math.prod(conv_geometry(node).kernel), rw.op("Shape", x, end=1)
    images = rw.op("Mul", batch, rw.ints([groups]))
    pairs = _regrouped(rw, offsets, images, taps, 2, like=offsets)
    coordinates = (rw.op("Unsqueeze", _deformed_coordinates(rw, node, pairs, axis), axes=[4]) for axis in (1, 0))
    rows = rw.op("Mul", rw.op("Shape", offsets, start=2, end=3), rw.ints([taps]))
    stacked = rw.op("Concat", images, rows, rw.op("Shape", offsets, start=3), rw.ints([2]), axis=0)
    grid = rw.op("Reshape", rw.op("Concat", *coordinates, axis=4), stacked, allowzero=1)
    samples = rw.op("GridSample", _regrouped(rw, x, images, channels // groups, like=x), grid)
    if mask:
        by_tap = _regrouped(rw, samples, images, channels // groups, taps, like=offsets)
        samples = rw.op("Mul", by_tap, _regrouped(rw, mask, images, 1, taps, like=offsets))
    return samples


@legalizer("DeformConv")
@computed_in_fp32
def deformable_conv(node: Node, rw: Rewriter) -> Rewrite:
    """DeformConv(x, w, offsets) -> w times what GridSample finds at each tap, for a 2-D image."""
    (x, weights, offsets), bias, groups = node.inputs[:3], node.input(3), node.attrs.get("group", 1)
    if x.rank != 4:
        return Refusal("its image is not 2-D")
    filters, *filter_shape = numbers(weights.shape)
    depth, batch = math.prod(filter_shape), rw.op("Shape", x, end=1)
    matrices = rw.op("Reshape", weights, rw.ints([groups, filters // groups, depth]))
    pixels = rw.op("ReduceProd", rw.op("Shape", offsets, start=2))
    shape = rw.op("Concat", batch, rw.ints([groups, depth]), pixels, axis=0)
    columns = rw.op("Reshape", _deformed_samples(rw, node), shape, allowzero=1)
    y = _regrouped(rw, rw.op("MatMul", matrices, columns), batch, filters, like=offsets)
    return rw.op("Add", y, rw.op("Unsqueeze", bias, axes=[1, 2])) if bias else y


def _sample_places(rw: Rewriter, node: Node, axis: int, count: int) -> Value:
    """[region, sample]: the evenly spaced places at which a RoiAlign samples along one axis, in pixels."""
    regions, attrs = node.inputs[1], node.attrs
    scaled = rw.op("Mul", regions, rw.scalar(attrs.get("spatial_scale", 1), FLOAT))
    start, end = (rw.op("Gather", scaled, rw.ints([corner - axis]), axis=1) for corner in (1, 3))
    length = rw.op("Sub", end, start)
    if rw.opset >= 16 and attrs.get("coordinate_transformation_mode", "half_pixel") == "half_pixel":
        start = rw.op("Sub", start, rw.scalar(0.5, FLOAT))
    else:
        length = rw.op("Max", length, rw.scalar(1, FLOAT))
    shares = (np.arange(count, dtype=np.float32) + np.float32(0.5)) / np.float32(count)
    return rw.op("Add", start, rw.op("Mul", length, rw.constant(shares)))


def _neighbours(rw: Rewriter, places: Value, size: Value) -> list[tuple[Value, Value]]:
    """The index and the weight of the two pixels around each place. One that is over a pixel outside has no weight."""
    zero, one, length = rw.scalar(0, FLOAT), rw.scalar(1, FLOAT), rw.op("Cast", size, to=FLOAT)
    last = rw.op("Sub", length, one)
    is_outside = rw.op("Or", rw.op("Less", places, rw.scalar(-1, FLOAT)), rw.op("Greater", places, length))
    clamped = rw.op("Min", rw.op("Max", places, zero), last)
    low = rw.op("Floor", clamped)
    share = rw.op("Sub", clamped, low)
    pixels = (low, rw.op("Sub", one, share)), (rw.op("Min", rw.op("Add", low, one), last), share)
    return [(rw.op("Cast", at, to=INT64), rw.op("Where", is_outside, zero, weight)) for at, weight in pixels]


@legalizer("RoiAlign")
def align_regions(node: Node, rw: Rewriter) -> Rewrite:
    """RoiAlign(x) -> the mean of each bin's bilinear samples, when all bins have the same number of them."""
    (x, _, images), attrs = node.inputs, node.attrs
    ratio, bins = attrs.get("sampling_ratio", 0), (attrs.get("output_height", 1), attrs.get("output_width", 1))
    if ratio < 1 or attrs.get("mode", "avg") != "avg" or x.dtype != FLOAT or not rw.has("Range"):
        return Refusal("it takes a maximum, or a number of samples that depends on the region, or is not in fp32")
    if rw.sizes.elements(node.output) * ratio**2 > MAX_SAMPLED:
        raise NotConstant("its samples would take too much memory")
    height, width = (scalar_length(rw, x, axis) for axis in (2, 3))
    rows = _neighbours(rw, rw.op("Unsqueeze", _sample_places(rw, node, 0, bins[0] * ratio), axes=[2]), height)
    columns = _neighbours(rw, rw.op("Unsqueeze", _sample_places(rw, node, 1, bins[1] * ratio), axes=[1]), width)
    pixels = rw.op("Flatten", rw.op("Transpose", x, perm=[0, 2, 3, 1]), axis=3)
    first_row = rw.op("Mul", rw.op("Unsqueeze", images, axes=[1, 2]), height)
    corners = []
    for row, row_weight in rows:
        for column, column_weight in columns:
            index = rw.op("Add", rw.op("Mul", rw.op("Add", first_row, row), width), column)
            weight = rw.op("Unsqueeze", rw.op("Mul", row_weight, column_weight), axes=[3])
            corners.append(rw.op("Mul", rw.op("Gather", pixels, index), weight))
    samples = rw.op("Transpose", chained(rw, "Add", corners), perm=[0, 3, 1, 2])
    by_bin = rw.op("Reshape", samples, rw.ints([0, 0, bins[0], ratio, bins[1], ratio]))
    return rw.op("ReduceMean", by_bin, axes=[3, 5], keepdims=0)
