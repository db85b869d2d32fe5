"""A convolution of an enlarged image multiplies each pixel by several taps, which can be summed first."""

from __future__ import annotations

import itertools

import numpy as np
from onnx import TensorProto

from onnxopt.analysis.numerics import may_be_infinite
from onnxopt.graph import Array, Node, Tensor
from onnxopt.ops import conv_geometry
from onnxopt.ops.parameters import numbers
from onnxopt.passes.rules import Refusal, Rewrite, Rewriter, regrouping, rule

_REPEATING = {
    ("asymmetric", "floor"),
    *itertools.product(("half_pixel", "pytorch_half_pixel"), ("round_prefer_floor", "round_prefer_ceil")),
}
"""The modes in which an enlargement by a whole factor repeats each pixel."""
_MOST_FACTOR = 4


def _factors(resize: Node) -> tuple[int, ...] | None:
    """Along each spatial axis, if the Resize only repeats pixels."""
    attrs, before, after = resize.attrs, resize.inputs[0].shape, resize.output.shape
    modes = attrs.get("coordinate_transformation_mode", "half_pixel"), attrs.get("nearest_mode", "round_prefer_floor")
    if attrs.get("mode", "nearest") != "nearest" or resize.graph.opset < 11 or modes not in _REPEATING:
        return None
    scales = resize.input(2)
    if (scales and (not scales.const or (scales.const.array() % 1).any())) or before[:2] != after[:2]:
        return None
    pairs = zip(before[2:], after[2:], strict=True)
    factors = tuple(next((k for k in range(1, _MOST_FACTOR + 1) if a * k == b), 0) for a, b in pairs)
    return factors if all(factors) else None


def _spread(weights: Array, factors: tuple[int, ...]) -> Array:
    """The filters of the ConvTranspose: each flipped, and convolved with a box as wide as the factor."""
    for axis, factor in enumerate(factors, 2):
        before, after = [(0, 0)] * axis, [(0, 0)] * (len(factors) + 1 - axis)
        paddings = ([*before, (at, factor - 1 - at), *after] for at in range(factor))
        weights = np.sum([np.pad(np.flip(weights, axis), padding) for padding in paddings], 0)
    return weights.swapaxes(0, 1)


@rule("Resize", enables=("conv-2d",), growth=3)
@regrouping
def before_enlarging(node: Node, rw: Rewriter) -> Rewrite:
    """conv(repeat(x, s), W) -> conv_transpose(x, W * box(s)) with the stride s. For 3×3 and s = 2 that is 16 for 36."""
    conv, x = node.output.sole_consumer, node.inputs[0]
    if not conv or conv.op != "Conv" or conv.inputs[0] is not node.output or not (weight := conv.inputs[1].const):
        return Refusal("no convolution with constant weights is its only reader")
    geometry, factors = conv_geometry(conv), _factors(node)
    if x.dtype != TensorProto.FLOAT or not factors or may_be_infinite(x):
        return Refusal("it does not just repeat finite fp32 pixels")
    if geometry.pads is None or max(*geometry.strides, *geometry.dilations, geometry.group) > 1:
        return Refusal("the convolution is strided, dilated or grouped")
    crops = [taps - 1 - pad for taps, pad in zip(geometry.kernel * 2, geometry.pads, strict=True)]
    if min(crops) < 0:
        return Refusal("the padding is wider than the taps reach")
    filters, channels = numbers(weight.shape[:2])
    kernel = [taps + factor - 1 for taps, factor in zip(geometry.kernel, factors, strict=True)]
    spread = Tensor.derived((channels, filters, *kernel), lambda w: _spread(w, factors), weight)
    return {conv.output: rw.op("ConvTranspose", x, rw.constant(spread), conv.input(2), strides=factors, pads=crops)}
