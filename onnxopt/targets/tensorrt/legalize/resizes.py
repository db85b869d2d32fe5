"""A Resize that follows a loop or an If. With a range of sizes, TensorRT-RTX builds one there only at rank 4."""

from __future__ import annotations

import numpy as np
from onnx import helper

from onnxopt.graph import Node, Value
from onnxopt.passes.rules import Refusal, Rewrite, Rewriter, rule
from onnxopt.targets.tensorrt.limits.control_flow import IMAGE_RANK, resizes_after_control_flow


def _after_ones(rw: Rewriter, parameter: Value, count: int) -> Value:
    """Scales or sizes, with a 1 for each new axis. One that is left out or empty stays so."""
    if not parameter or parameter.shape == (0,):
        return parameter
    ones = np.ones(count, helper.tensor_dtype_to_np_dtype(parameter.dtype))
    if parameter.const:  # shape inference reads scales only from a constant
        return rw.constant(np.concatenate([ones, parameter.const.array()]))
    return rw.op("Concat", rw.constant(ones), parameter, axis=0)


@rule("Resize")
def resize_as_image(node: Node, rw: Rewriter) -> Rewrite:
    """Resize(x) -> squeeze(Resize(unsqueeze(x))), for an x of lower rank than an image that follows a loop or an If."""
    if not resizes_after_control_flow(node):
        return Refusal("TensorRT builds it as it is")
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
