"""Operators that slide a window: convolutions and pools."""

from __future__ import annotations

from typing import NamedTuple

from onnx import TensorProto

from onnxopt.graph import Node, NotConstant, Type, Value
from onnxopt.ops.parameters import numbers, require
from onnxopt.symbolic import Dim, equal, floor_divide, maximum, minimum, unknown


class Geometry(NamedTuple):
    kernel: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: tuple[int, ...] | None
    """All beginnings, then all ends. None where auto_pad makes them depend on the input's size."""
    group: int

    @property
    def spans(self) -> tuple[int, ...]:
        """The extent of the dilated kernel."""
        return tuple((k - 1) * d + 1 for k, d in zip(self.kernel, self.dilations, strict=True))


def _weight(node: Node) -> Value:
    return node.inputs[3 if node.op == "QLinearConv" else 1]


def conv_geometry(node: Node) -> Geometry:
    """The window of a convolution or pool, with every default filled in."""
    attrs = node.attrs
    kernel = attrs.get("kernel_shape") or numbers(_weight(node).shape[2:])
    ones, mode = (1,) * len(kernel), attrs.get("auto_pad") or "NOTSET"
    pads = attrs.get("pads") if mode == "NOTSET" else None
    geometry = Geometry(
        kernel,
        attrs.get("strides") or ones,
        attrs.get("dilations") or ones,
        pads or (0,) * 2 * len(kernel),
        attrs.get("group", 1),
    )
    if "output_shape" in attrs:
        return geometry._replace(pads=None)
    return geometry._replace(pads=_same_pads(node, geometry, mode)) if mode.startswith("SAME") else geometry


def _same_pads(node: Node, geometry: Geometry, mode: str) -> tuple[int, ...] | None:
    if node.op == "ConvTranspose" or max(geometry.dilations) > 1:  # runtimes disagree on these
        return None
    smaller, larger = [], []
    for axis, (span, stride) in enumerate(zip(geometry.spans, geometry.strides, strict=True), 2):
        size = 1 if stride == 1 else node.inputs[0].shape[axis]
        if not isinstance(size, int) or (total := span - 1 - (size - 1) % stride) < 0:
            return None
        smaller.append(total // 2)
        larger.append(total - total // 2)
    return (*smaller, *larger) if mode == "SAME_UPPER" else (*larger, *smaller)


def _pool_steps(size: Dim, span: int, stride: int, before: int, after: int, ceil_mode: int) -> Dim:
    room = size + before + after - span
    rounded_down, rounded_up = floor_divide(room, stride) + 1, floor_divide(room + stride - 1, stride) + 1
    if ceil_mode:  # no window starts in the padding at the end
        return minimum(rounded_up, floor_divide(size + before - 1, stride) + 1)
    # Where the window exceeds the input, ONNX Runtime rounds towards zero. It takes no empty axis.
    overhang = span - before - after
    if overhang <= 1:
        return rounded_down
    return maximum(rounded_down, 1 if overhang <= stride else minimum(rounded_up, 1))


def _spatial(node: Node, geometry: Geometry) -> list[Dim]:
    sizes, pads, is_pool = node.inputs[0].shape[2:], geometry.pads, node.op.endswith("Pool")
    require(len(sizes) == len(geometry.kernel), "the input's rank does not suit the kernel")
    result = []
    for axis, (size, span, stride) in enumerate(zip(sizes, geometry.spans, geometry.strides, strict=True)):
        if pads is None:
            result.append(unknown() if max(geometry.dilations) > 1 else floor_divide(size + stride - 1, stride))
        elif is_pool:
            ceil_mode = node.attrs.get("ceil_mode", 0)
            result.append(_pool_steps(size, span, stride, pads[axis], pads[axis + len(sizes)], ceil_mode))
        else:
            result.append(floor_divide(size + pads[axis] + pads[axis + len(sizes)] - span, stride) + 1)
    return result


def conv_type(node: Node) -> Type:
    x, weight, geometry = node.inputs[0], _weight(node), conv_geometry(node)
    require(x.rank == weight.rank > 2, "the input and the weight differ in rank")
    require(equal(x.shape[1], weight.shape[1] * geometry.group) is not False, "the channels do not match")
    dtype = {"ConvInteger": TensorProto.INT32, "QLinearConv": node.input(7).dtype}.get(node.op, x.dtype)
    return Type(dtype, (x.shape[0], weight.shape[0], *_spatial(node, geometry)))


def conv_transpose_type(node: Node) -> Type:
    x, weight, geometry = node.inputs[0], node.inputs[1], conv_geometry(node)
    require(x.rank == weight.rank > 2, "the input and the weight differ in rank")
    count, pads = x.rank - 2, geometry.pads
    extra = node.attrs.get("output_padding") or (0,) * count
    sizes: list[Dim] = list(node.attrs.get("output_shape", ())[-count:])
    for axis in range(len(sizes), count):
        size, stride, span = x.shape[2 + axis], geometry.strides[axis], geometry.spans[axis] + extra[axis]
        if pads is None:
            sizes.append(size * stride if span >= stride and not extra[axis] else unknown())
        else:
            sizes.append((size - 1) * stride + span - pads[axis] - pads[axis + count])
    return Type(x.dtype, (x.shape[0], weight.shape[1] * geometry.group, *sizes))


def pool_types(node: Node) -> list[Type]:
    x = node.inputs[0]
    if "kernel_shape" not in node.attrs:
        raise NotConstant("the pool has no kernel_shape")
    shape = (*x.shape[:2], *_spatial(node, conv_geometry(node)))
    return [Type(x.dtype, shape), Type(TensorProto.INT64, shape)]


def global_pool_type(node: Node) -> Type:
    x = node.inputs[0]
    return Type(x.dtype, (*x.shape[:2], *(1,) * (x.rank - 2)))
