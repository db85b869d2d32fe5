"""Sliding windows that TensorRT lacks: dilated and very large ones, higher norms, and the indices of a MaxPool."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

import numpy as np
from onnx import TensorProto

from onnxopt.analysis.numerics import may_spread_nan
from onnxopt.graph import Array, Node, NotConstant, Tensor, Value, numpy_dtype
from onnxopt.graph.types import FLOATS
from onnxopt.ops import conv_geometry
from onnxopt.ops.parameters import numbers
from onnxopt.passes.rules import Refusal, Rewrite, Rewriter
from onnxopt.passes.shape_nodes import computed
from onnxopt.targets.tensorrt.legalize.rules import legalizer
from onnxopt.targets.tensorrt.legalize.tensors import count_up_to, flattened, reshape_or_refuse
from onnxopt.targets.tensorrt.limits.forms import MAX_WINDOW

FLOAT = TensorProto.FLOAT
_DILATED_AVERAGE_OPSET = 19
MAX_TAPS = 81
"""The largest window that is decomposed, since each of its positions takes a few nodes."""


@legalizer("ConvTranspose")
def dilate_kernel(node: Node, rw: Rewriter) -> Rewrite:
    """A ConvTranspose that is both strided and dilated -> one that has zeros between its constant weights."""
    weights, window = node.inputs[1].const, conv_geometry(node)
    if not weights:
        return Refusal("its weights are not constant")
    if may_spread_nan(node.inputs[0], max(window.spans) - 1):
        return Refusal("its input may be NaN or infinite, and would meet the zeros between the weights")
    shape = (*weights.shape[:2], *window.spans)

    def dilated(kernel: Array) -> Array:
        result = np.zeros(shape, kernel.dtype)
        result[tuple(slice(None, None, step) for step in (1, 1, *window.dilations))] = kernel
        return result

    kernel = rw.constant(Tensor.derived(shape, dilated, weights))
    return rw.like(node, node.inputs[0], kernel, dilations=None, kernel_shape=None).output


@legalizer("ConvTranspose")
def dilate_input(node: Node, rw: Rewriter) -> Rewrite:
    """A ConvTranspose that is both strided and dilated -> one with unit strides, and zeros between its pixels."""
    x, window = node.inputs[0], conv_geometry(node)
    if window.pads is None:
        return Refusal("its padding depends on the size")
    (channels,), count = numbers(node.inputs[1].shape[:1]), len(window.kernel)
    # An output padding must be below the stride or the dilation, so it goes to the step that it suits.
    extra = np.array(node.attrs.get("output_padding") or (0,) * count)
    early = np.where(extra < window.strides, extra, 0)
    ones = rw.constant(np.ones((channels, 1, *(1,) * count), numpy_dtype(x.dtype)))
    spaced = rw.op("ConvTranspose", x, ones, group=channels, strides=window.strides, output_padding=early.tolist())
    return rw.like(node, spaced, strides=None, output_padding=(extra - early).tolist()).output


def _taps(rw: Rewriter, pool: Node, x: Value, padding: float, steps: Value) -> Iterator[Value]:
    """For each place in the pool's window, the elements of x that it meets in `steps` steps along each axis."""
    window = conv_geometry(pool)
    if window.pads is None or math.prod(window.kernel) > MAX_TAPS:
        raise NotConstant("its padding depends on the size, or its window is too large")
    count = len(window.kernel)
    overhangs = np.add(window.pads[count:], window.strides) - 1  # the last window may reach past the padding
    padded = rw.op("Pad", x, pads=[0, 0, *window.pads[:count], 0, 0, *overhangs.tolist()], value=padding)
    reach = rw.op("Mul", steps, rw.ints(window.strides))
    for place in itertools.product(*map(range, window.kernel)):
        starts = np.multiply(place, window.dilations).tolist()
        ends = rw.op("Add", reach, rw.ints(starts))
        yield rw.op("Slice", padded, starts=starts, ends=ends, axes=range(2, 2 + count), steps=window.strides)


@legalizer("MaxPool")
def pool_by_taps(node: Node, rw: Rewriter) -> Rewrite:
    """A MaxPool that is dilated or gives indices -> a running maximum over its window, in which the first one wins."""
    x, window = node.inputs[0], conv_geometry(node)
    has_indices, is_dilated = any(value.uses for value in node.outputs[1:]), max(window.dilations) > 1
    if not (has_indices or is_dilated) or node.attrs.get("storage_order") or x.dtype not in FLOATS:
        return Refusal("its indices are unused, or it does not pool floats in row-major order")
    if not rw.has("Range"):
        return Refusal("the opset has no Range")
    undilated = rw.op("MaxPool", x, **{**node.attrs, "kernel_shape": window.spans, "dilations": None})
    steps = rw.op("Gather", rw.op("Shape", undilated), rw.ints(range(2, x.rank)))
    count = count_up_to(rw, rw.op("Size", x))
    places = reshape_or_refuse(rw, count, x.shape)
    taps = zip(_taps(rw, node, x, -math.inf, steps), _taps(rw, node, places, -1, steps), strict=True)
    best, index = next(taps)
    for tap, place in taps:
        is_padding = rw.op("Less", index, rw.ints(0))
        wins = rw.op("Or", rw.op("Greater", tap, best), is_padding)
        best, index = rw.op("Where", wins, tap, best), rw.op("Where", wins, place, index)
    return dict(zip(node.outputs, (best if is_dilated else undilated, index), strict=False))


@legalizer("LpPool")
def norm_by_average(node: Node, rw: Rewriter) -> Rewrite:
    """LpPool(x) -> (the window's size × AveragePool(|x|^p))^(1/p), when it is dilated or p is beyond 2."""
    x, attrs = node.inputs[0], dict(node.attrs)
    p = attrs.pop("p", 2)
    if attrs.get("ceil_mode"):
        return Refusal("its last window is cut short")
    if rw.opset < _DILATED_AVERAGE_OPSET and max(attrs.pop("dilations", (1,))) > 1:
        return Refusal("the opset's AveragePool has no dilations")
    powers = rw.op("Pow", rw.op("Abs", rw.op("Cast", x, to=FLOAT)), rw.scalar(p, FLOAT))
    means = rw.op("AveragePool", powers, count_include_pad=1, **attrs)
    sums = rw.op("Mul", means, rw.scalar(math.prod(attrs["kernel_shape"]), FLOAT))
    return rw.op("Cast", rw.op("Pow", sums, rw.scalar(1 / p, FLOAT)), to=x.dtype)


@legalizer("AveragePool", "MaxPool")
def pool_axis_by_axis(node: Node, rw: Rewriter) -> Rewrite:
    """A pool whose window is too large for TensorRT -> one pool along each axis."""
    window, y = conv_geometry(node), node.inputs[0]
    if max(window.kernel) >= MAX_WINDOW or len(node.outputs) > 1:
        return Refusal("its window is too long on one axis, or it gives indices")
    count = len(window.kernel)
    for axis in range(count):
        alone = {
            name: [size if place % count == axis else int(name != "pads") for place, size in enumerate(sizes)]
            for name, sizes in node.attrs.items()
            if isinstance(sizes, tuple)
        }
        y = rw.like(node, y, **alone).output
    return y


def _unpooled_shape(rw: Rewriter, node: Node) -> Value:
    x, window = node.inputs[0], conv_geometry(node)
    pads, count = window.pads or (), len(window.kernel)
    sizes = [
        (size - 1) * stride + kernel - pads[axis] - pads[axis + count]
        for axis, (size, stride, kernel) in enumerate(zip(x.shape[2:], window.strides, window.kernel, strict=True))
    ]
    return computed(rw, [*x.shape[:2], *sizes], x)


@legalizer("MaxUnpool")
def unpool_by_scatter(node: Node, rw: Rewriter) -> Rewrite:
    """MaxUnpool(x, i) -> zeros, flattened, with x scattered to i."""
    x, indices = node.inputs[:2]
    zeros = rw.op("Expand", rw.scalar(0, x.dtype), node.input(2) or _unpooled_shape(rw, node))
    flat = [flattened(rw, value) for value in (zeros, indices, x)]
    return reshape_or_refuse(rw, rw.op("ScatterElements", *flat), zeros.shape)
