"""Resizes that TensorRT builds after a small change. `matrices` has those that it lacks altogether."""

from __future__ import annotations

import numpy as np

from onnxopt.graph import Node, Value, numpy_dtype
from onnxopt.graph.types import FLOATS
from onnxopt.passes.rules import Refusal, Rewrite, Rewriter
from onnxopt.symbolic import less_equal
from onnxopt.targets.tensorrt.legalize.rules import legalizer
from onnxopt.targets.tensorrt.limits.control_flow import IMAGE_RANK


def _after_ones(rw: Rewriter, parameter: Value, count: int) -> Value:
    """Scales or sizes, with a 1 for each new axis. One that is left out or empty stays so."""
    if not parameter or parameter.shape == (0,):
        return parameter
    ones = np.ones(count, numpy_dtype(parameter.dtype))
    if parameter.const:  # shape inference reads scales only from a constant
        return rw.constant(np.concatenate([ones, parameter.const.array()]))
    return rw.op("Concat", rw.constant(ones), parameter, axis=0)


@legalizer("Resize")
def resize_as_image(node: Node, rw: Rewriter) -> Rewrite:
    """Resize(x) -> squeeze(Resize(unsqueeze(x))), for an x of lower rank than an image that follows a loop or an If."""
    x, count = node.inputs[0], IMAGE_RANK - node.inputs[0].rank
    if count < 0 or x.shape[:-2] != node.output.shape[:-2]:
        return Refusal("it is not like an image, of which only the last two axes are resized")
    if node.attrs.get("coordinate_transformation_mode") == "tf_crop_and_resize":
        return Refusal("TensorRT crops at no rank")
    image = rw.op("Unsqueeze", x, axes=range(count))
    if "axes" in node.attrs:
        resized = rw.like(node, image, axes=[axis % x.rank + count for axis in node.attrs["axes"]])
    else:
        first = 2 if rw.opset >= 11 else 1  # the slot of the scales, which the sizes follow
        parameters = (_after_ones(rw, parameter, count) for parameter in node.inputs[first:])
        resized = rw.like(node, image, *node.inputs[1:first], *parameters)
    return rw.op("Squeeze", resized.output, axes=range(count))


def _never_shrinks(resize: Node) -> bool:
    if (scales := resize.input(2).const) and scales.size:
        return bool((scales.array() >= 1).all())
    return all(map(less_equal, resize.inputs[0].shape, resize.output.shape))


@legalizer("Resize")
def drop_antialiasing(node: Node, rw: Rewriter) -> Rewrite:
    """A linear Resize that never shrinks -> one that does not antialias, since its filter is then as narrow."""
    attrs = node.attrs
    if not attrs.get("antialias") or attrs.get("mode") != "linear" or node.output.dtype not in FLOATS:
        return Refusal("it does not antialias floats with a linear filter")
    if attrs.get("exclude_outside") or not _never_shrinks(node):
        return Refusal("it may shrink an axis, or drops what is outside")
    return rw.like(node, antialias=None).output
