"""Nodes that give their input back, and pairs that are one node."""

from __future__ import annotations

import numpy as np
from onnx import TensorProto, helper

from onnxopt.graph import Node, Value
from onnxopt.ops import axis_of, elements, integers, is_pure, pad_amounts, reduced_axes, slice_ranges
from onnxopt.ops.shapes import COUNTABLE
from onnxopt.passes.rules import Refusal, Rewrite, Rewriter, rule

_PLAIN = COUNTABLE | {TensorProto.FLOAT16, TensorProto.FLOAT, TensorProto.DOUBLE}
_READ_UP_TO = 1 << 16  # elements; a larger constant is not read just to see whether it is uniform
_HAS_EFFECT = Refusal("it changes its input")

# For each operator, its neutral operand and the slots where that may stand. Adding +0.0 would turn -0.0 into +0.0.
_NEUTRAL: dict[str, tuple[float, tuple[int, ...]]] = {
    "Add": (-0.0, (1, 0)),
    "Sub": (0.0, (1,)),
    "Mul": (1, (1, 0)),
    "Div": (1, (1,)),
    "Pow": (1, (1,)),
    "And": (1, (1, 0)),
    "Or": (0, (1, 0)),
    "Xor": (0, (1, 0)),
}


def _is_all(value: Value, number: float) -> bool:
    """Whether every element is this number, with its sign if it is a floating-point zero."""
    if node := value.made_by("Expand"):
        value = node.inputs[0]
    tensor = value.const
    if node := value.made_by("ConstantOfShape"):
        if "value" not in node.attrs:
            return number == 0 and not np.signbit(number)
        tensor = node.attrs["value"]
    if tensor is None or tensor.size > _READ_UP_TO or tensor.dtype not in _PLAIN | {TensorProto.BFLOAT16}:
        return False
    array = tensor.array()
    return bool(array.size) and array.flat[0] == number and array.tobytes() == np.full_like(array, number).tobytes()


def _keeps_shape(node: Node, x: Value) -> bool:
    if x.type.shape is None:
        return all(value is x or value.type.shape == () for value in node.inputs)
    return node.output.type.shape == x.shape


@rule("Identity", "Concat", "Sum", "Mean", "Min", "Max", "Split")
def single(node: Node, rw: Rewriter) -> Rewrite:
    """f(x) -> x, for Identity, and for operators of many inputs or outputs that have one."""
    is_single = len(node.outputs) == 1 and (len(node.inputs) == 1 or node.op == "Split")
    return node.inputs[0] if is_single and node.input(0) else _HAS_EFFECT


@rule("Dropout")
def inference_dropout(node: Node, rw: Rewriter) -> Rewrite:
    """dropout(x) -> x, outside training, where the mask is not read."""
    return node.inputs[0] if is_pure(node) and not any(mask.uses for mask in node.outputs[1:]) else _HAS_EFFECT


@rule(*_NEUTRAL)
def neutral_operand(node: Node, rw: Rewriter) -> Rewrite:
    """x * 1, x / 1, x ** 1, x - 0, x + -0, x and true, x or false -> x, where the operand broadcasts nothing."""
    number, slots = _NEUTRAL[node.op]
    for slot in slots:
        if _is_all(node.input(slot), number) and _keeps_shape(node, x := node.input(1 - slot)):
            return x
    return _HAS_EFFECT


@rule("Where")
def decided_where(node: Node, rw: Rewriter) -> Rewrite:
    """where(true, x, y), where(false, y, x), where(c, x, x) -> x, where nothing broadcasts x."""
    condition, a, b = node.inputs
    takes_first = a is b or _is_all(condition, 1)
    x = a if takes_first else b
    return x if (takes_first or _is_all(condition, 0)) and _keeps_shape(node, x) else _HAS_EFFECT


@rule("Neg", "Not", "BitwiseNot")
def involution(node: Node, rw: Rewriter) -> Rewrite:
    """f(f(x)) -> x."""
    inner = node.inputs[0].made_by(node.op)
    return inner.inputs[0] if inner else _HAS_EFFECT


def _is_lossless(source: int, middle: int, target: int) -> bool:
    """Whether a cast through `middle` gives what the direct one does."""
    if source == TensorProto.BFLOAT16:
        return middle in (TensorProto.FLOAT, TensorProto.DOUBLE) and target == source
    if not {source, middle, target} <= _PLAIN:
        return False
    a, b = map(helper.tensor_dtype_to_np_dtype, (source, middle))
    if a.kind in "iu" and b.kind == "f":  # a number out of range wraps as an integer, but not as a float
        return a.itemsize < b.itemsize and target == source
    return bool(np.can_cast(a, b))


@rule("Cast", "CastLike")
def plain_cast(node: Node, rw: Rewriter) -> Rewrite:
    """cast(x) -> x for its own type, cast(widen(x)) -> cast(x), and CastLike -> Cast where the type is known."""
    x, dtype = node.inputs[0], node.output.dtype
    if not dtype:
        return Refusal("the element type is unknown")
    if x.dtype == dtype and (dtype in _PLAIN or dtype in (TensorProto.BFLOAT16, TensorProto.STRING)):
        return x  # to a float8 type, even its own, a cast saturates
    if (inner := x.made_by("Cast")) and _is_lossless(inner.inputs[0].dtype, x.dtype, dtype):
        x = inner.inputs[0]
    elif node.op == "Cast":
        return _HAS_EFFECT
    return rw.op("Cast", x, **{**node.attrs, "to": dtype})


@rule("Slice", "Pad", "Tile", "Gather", "ReduceSum", "ReduceMean", "ReduceProd", "ReduceMin", "ReduceMax")
def whole(node: Node, rw: Rewriter) -> Rewrite:
    """f(x) -> x, where f takes each element once, in order, and adds none."""
    x = node.inputs[0]
    if node.output.shape != x.shape:
        return _HAS_EFFECT
    match node.op:
        case "Slice":
            is_whole = not slice_ranges(node)
        case "Pad":
            is_whole = set(pad_amounts(node)) <= {(0, 0)}
        case "Tile":
            is_whole = set(elements(node.inputs[1])) <= {1}
        case "Gather":
            indices = integers(node.inputs[1])
            is_whole = node.inputs[1].rank == 1 and indices == tuple(range(len(indices)))
        case _:
            is_whole = not reduced_axes(node)
    return x if is_whole else _HAS_EFFECT


@rule("Concat")
def empty_parts(node: Node, rw: Rewriter) -> Rewrite:
    """concat(x, empty, y) -> concat(x, y)."""
    axis = axis_of(node)
    parts = [value for value in node.inputs if value.shape[axis : axis + 1] != (0,)]
    return rw.op("Concat", *parts, axis=axis) if 0 < len(parts) < len(node.inputs) else _HAS_EFFECT
