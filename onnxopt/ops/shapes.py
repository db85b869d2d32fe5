"""Shape functions by family, and for the operators whose sizes take arithmetic that ONNX's schemas cannot do.

Each reads a node whose inputs are typed. It may raise Invalid, or else NotConstant or UnknownRank to leave the
element type and rank to the schema.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable

import numpy as np
from onnx import TensorProto

from onnxopt.graph import Node, NotConstant, Tensor, Type
from onnxopt.graph.attributes import constant_value
from onnxopt.ops.parameters import (
    MAX_ELEMENTS,
    axis_of,
    elements,
    normalized,
    pad_amounts,
    reduced_axes,
    require,
    split_sizes,
)
from onnxopt.symbolic import Dim, Expr, Shape, broadcast, equal, floor_divide, is_resolved, maximum, product, unknown

INT64, BOOL = TensorProto.INT64, TensorProto.BOOL
COUNTABLE = frozenset(
    {BOOL, INT64, TensorProto.INT32, TensorProto.INT16, TensorProto.INT8}
    | {TensorProto.UINT64, TensorProto.UINT32, TensorProto.UINT16, TensorProto.UINT8}
)
"""The element types that have symbolic `data`."""


def constant_type(tensor: Tensor) -> Type:
    if tensor.dtype in COUNTABLE and tensor.size <= MAX_ELEMENTS:
        return Type(tensor.dtype, tensor.shape, tuple(map(int, tensor.array().reshape(-1).tolist())))
    return Type(tensor.dtype, tensor.shape)


def precision(dim: Dim) -> tuple[int, str, int]:
    """Orders equal dimensions, the most telling first: a number, the inputs' sizes, then the oldest unknown."""
    if isinstance(dim, int):
        return 0, "", 0
    if is_resolved(dim):
        return 1, "", len(dim.key)
    leaves = (leaf for monomial in dim.terms for atom in monomial for leaf in atom.leaves)
    return 2, max(leaf.name for leaf in leaves if leaf.kind == "unknown"), len(dim.key)


def _sizes(dims: Iterable[Dim | None]) -> Shape:
    shape = tuple(unknown() if dim is None else dim for dim in dims)
    require(not any(isinstance(dim, int) and dim < 0 for dim in shape), "a size is negative")
    return shape


def broadcast_shapes(a: Shape, b: Shape) -> Shape:
    if a == b:
        return a
    if len(a) < len(b):
        a, b = b, a
    lead = len(a) - len(b)
    for x, y in zip(a[lead:], b, strict=True):
        require(x == y or isinstance(x, Expr) or isinstance(y, Expr) or 1 in (x, y), "the shapes do not broadcast")
    return (*a[:lead], *map(broadcast, a[lead:], b))


def same(node: Node) -> Type:
    """The type of input 0, whose elements change."""
    return Type(node.inputs[0].dtype, node.inputs[0].type.shape)


def identity(node: Node) -> Type:
    return node.inputs[0].type


def flags(node: Node) -> Type:
    return Type(BOOL, node.inputs[0].type.shape)


def dropout(node: Node) -> list[Type]:
    """Before opset 10 the mask has the type of the data, so only its shape is stated."""
    return [same(node), Type(BOOL if len(node.inputs) > 1 else 0, node.inputs[0].type.shape)]


def cast(node: Node) -> Type:
    return Type(node.attrs["to"] if node.op == "Cast" else node.inputs[1].dtype, node.inputs[0].type.shape)


def _broadcast_inputs(node: Node) -> Shape | None:
    shapes = [value.type.shape for value in node.inputs if value.type.shape is not None]
    if len(shapes) < len(node.inputs) or "broadcast" in node.attrs:
        return None
    return functools.reduce(broadcast_shapes, shapes)


def elementwise(node: Node) -> Type:
    """The inputs broadcast, and the operands share the result's element type."""
    operands = node.inputs[1:] if node.op == "Where" else node.inputs[:1] if node.op == "Pow" else node.inputs
    return Type(max(value.dtype for value in operands), _broadcast_inputs(node))


def comparison(node: Node) -> Type:
    return Type(BOOL, _broadcast_inputs(node))


def reduction(node: Node) -> Type:
    x, keep = node.inputs[0], node.attrs.get("keepdims", 1)
    dtype = INT64 if node.op.startswith("Arg") else x.dtype
    if x.type.shape is None:
        return Type(dtype)
    try:
        axes = reduced_axes(node)
    except NotConstant:
        return Type(dtype, tuple(1 if dim == 1 else unknown() for dim in x.shape) if keep else None)
    return Type(dtype, tuple(1 if i in axes else dim for i, dim in enumerate(x.shape) if keep or i not in axes))


def matmul(node: Node) -> Type:
    a, b = node.inputs[0].shape, node.inputs[3 if node.op == "QLinearMatMul" else 1].shape
    require(a and b and equal(a[-1], b[-2:][0]) is not False, "the contracted axes differ")
    dtype = {"MatMulInteger": TensorProto.INT32, "QLinearMatMul": node.input(7).dtype}.get(node.op)
    shape = (*broadcast_shapes(a[:-2], b[:-2]), *a[-2:-1], *b[1:][-1:])
    return Type(dtype or node.inputs[0].dtype or node.inputs[1].dtype, shape)


def gemm(node: Node) -> Type:
    """Opset 29 takes other ranks too. Those get no shape, which keeps the rules for matrices away."""
    a, b = node.inputs[0].shape, node.inputs[1].shape
    if len(a) != 2 or len(b) != 2:
        return Type(node.inputs[0].dtype)
    rows, columns = a[bool(node.attrs.get("transA"))], b[not node.attrs.get("transB")]
    return Type(node.inputs[0].dtype or node.inputs[1].dtype, (rows, columns))


def recurrent(node: Node) -> list[Type]:
    x, directions = node.inputs[0], 2 if node.attrs.get("direction") == "bidirectional" else 1
    states = [value.type.shape for value in node.inputs[5:7] if value.type.shape is not None]
    require(all(len(shape) == 3 for shape in (x.shape, *states)), "the input and the states must have rank 3")
    hidden = node.attrs.get("hidden_size") or node.inputs[2].shape[2]
    every: Shape
    last: Shape
    if node.attrs.get("layout"):
        every, last = (*x.shape[:2], directions, hidden), (x.shape[0], directions, hidden)
    else:
        every, last = (x.shape[0], directions, x.shape[1], hidden), (directions, x.shape[1], hidden)
    return [Type(x.dtype, every), Type(x.dtype, last), Type(x.dtype, last)]


def constant(node: Node) -> Type:
    if tensor := node.output.const or constant_value(dict(node.attrs)):
        return constant_type(tensor)
    sparse = node.attrs["sparse_value"].sparse_tensor
    return Type(sparse.values.data_type, tuple(sparse.dims))


def shape_of(node: Node) -> Type:
    if (shape := node.inputs[0].type.shape) is None:
        return Type(INT64, (unknown(),))
    dims = shape[node.attrs.get("start", 0) : node.attrs.get("end")]
    return Type(INT64, (len(dims),), dims)


def size_of(node: Node) -> Type:
    shape = node.inputs[0].type.shape
    return Type(INT64, (), None if shape is None else (product(shape),))


def constant_of_shape(node: Node) -> Type:
    fill = node.attrs.get("value")
    return Type(fill.dtype if fill else TensorProto.FLOAT, _sizes(elements(node.inputs[0])))


def range_of(node: Node) -> Type:
    dtype = node.inputs[0].dtype
    if dtype in COUNTABLE:
        (start,), (limit,), (step,) = map(elements, node.inputs)
        if start is not None and limit is not None and isinstance(step, int) and step:
            span = limit - start if step > 0 else start - limit
            return Type(dtype, (maximum(floor_divide(span + abs(step) - 1, abs(step)), 0),))
    elif len(given := [v.const.array().reshape(()) for v in node.inputs if v.const]) == 3 and given[2]:
        first, last, delta = given
        with np.errstate(all="ignore"):  # runtimes differ in the precision that they count in
            counts = {math.ceil(n) for n in ((last - first) / delta, (float(last) - float(first)) / float(delta))}
        if len(counts) == 1:
            return Type(dtype, (max(counts.pop(), 0),))
    return Type(dtype, (unknown(),))


def expand(node: Node) -> Type:
    return Type(node.inputs[0].dtype, broadcast_shapes(node.inputs[0].shape, _sizes(elements(node.inputs[1]))))


def tile(node: Node) -> Type:
    x, repeats = node.inputs[0], _sizes(elements(node.inputs[1]))
    require(len(repeats) == x.rank, "repeats does not match the input's rank")
    return Type(x.dtype, tuple(dim * times for dim, times in zip(x.shape, repeats, strict=True)))


def concat(node: Node) -> Type:
    axis, shapes = axis_of(node), [value.shape for value in node.inputs]
    require(all(len(shape) == len(shapes[0]) for shape in shapes), "the inputs differ in rank")
    filled = [shape for shape in shapes if 0 not in shape] or shapes  # ONNX Runtime overlooks an empty input
    dims = [min(dict.fromkeys(column), key=precision) for column in zip(*filled, strict=True)]
    for i, column in enumerate(zip(*filled, strict=True)):
        if i != axis and len({dim for dim in column if isinstance(dim, int)}) > 1:
            raise NotConstant("the inputs differ in size, which only an empty one may")
    dims[axis] = sum(shape[axis] for shape in shapes)
    return Type(max(value.dtype for value in node.inputs), tuple(dims))


def split(node: Node) -> list[Type]:
    x, axis = node.inputs[0], axis_of(node)
    sizes = _sizes(split_sizes(node))
    require(len(sizes) == len(node.outputs), "there are not as many sizes as outputs")
    require(equal(sum(sizes), x.shape[axis]) is not False, "the sizes do not add up")
    return [Type(x.dtype, (*x.shape[:axis], size, *x.shape[axis + 1 :])) for size in sizes]


def pad(node: Node) -> Type:
    x, amounts = node.inputs[0], pad_amounts(node)
    dims = (None if a is None or b is None else dim + a + b for dim, (a, b) in zip(x.shape, amounts, strict=True))
    return Type(x.dtype, _sizes(dims))


def gather(node: Node) -> Type:
    (x, indices), axis = node.inputs, axis_of(node)
    if isinstance(size := x.shape[axis], int):
        given = indices.type.data or ()
        require(all(-size <= i < size for i in given if isinstance(i, int)), "an index is out of range")
    return Type(x.dtype, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


def non_zero(node: Node) -> Type:
    shape = node.inputs[0].type.shape
    return Type(INT64, (len(shape) if shape else unknown(), unknown()))  # runtimes disagree on a scalar


def top_k(node: Node) -> list[Type]:
    x, axis = node.inputs[0], axis_of(node, -1)
    (k,) = (node.attrs["k"],) if "k" in node.attrs else _sizes(elements(node.inputs[1]))
    shape = (*x.shape[:axis], k, *x.shape[axis + 1 :])
    return [Type(x.dtype, shape), Type(INT64, shape)]


def one_hot(node: Node) -> Type:
    indices, depth, values = node.inputs
    (axis,) = normalized([node.attrs.get("axis", -1)], indices.rank + 1)
    (size,) = _sizes([int(depth.const.array().item())] if depth.const else depth.type.data or [None])
    return Type(values.dtype, (*indices.shape[:axis], size, *indices.shape[axis:]))


def _scaled(dim: Dim, scale: float) -> Dim:
    """floor(dim * scale), where single and double precision agree on it."""
    if isinstance(dim, int):
        single, double = int(np.float32(dim) * np.float32(scale)), int(dim * scale)
        return single if single == double else unknown()
    top, bottom = scale.as_integer_ratio()
    return floor_divide(dim * top, bottom) if top <= 64 else unknown()


def resize(node: Node) -> Type:
    x, sizes, attrs = node.inputs[0], node.input(3), node.attrs
    axes, dims = normalized(attrs.get("axes") or range(x.rank), x.rank), list(x.shape)
    scales = node.input(1 if len(node.inputs) == 2 else 2)
    resized: Iterable[Dim] = [unknown() for _ in axes]
    if sizes and sizes.shape != (0,):
        if attrs.get("keep_aspect_ratio_policy", "stretch") == "stretch":
            resized = _sizes(elements(sizes))
    elif attrs.get("coordinate_transformation_mode") != "tf_crop_and_resize" and (scales.const or "scales" in attrs):
        factors = scales.const.array().tolist() if scales.const else attrs["scales"]
        resized = [_scaled(dims[axis], factor) for axis, factor in zip(axes, factors, strict=True)]
    for axis, dim in zip(axes, resized, strict=True):
        dims[axis] = dim
    return Type(x.dtype, tuple(dims))


def depth_to_space(node: Node) -> Type:
    (n, c, h, w), block = node.inputs[0].shape, node.attrs["blocksize"]
    return Type(node.inputs[0].dtype, (n, floor_divide(c, block * block), h * block, w * block))


def space_to_depth(node: Node) -> Type:
    (n, c, h, w), block = node.inputs[0].shape, node.attrs["blocksize"]
    return Type(node.inputs[0].dtype, (n, c * block * block, floor_divide(h, block), floor_divide(w, block)))


def layer_normalization(node: Node) -> list[Type]:
    x, axis = node.inputs[0], axis_of(node, -1)
    statistic = Type(node.attrs.get("stash_type", TensorProto.FLOAT), (*x.shape[:axis], *(1,) * (x.rank - axis)))
    return [same(node), statistic, statistic]
