"""Magnitude and sensitivity: whether a regrouping that is exact in real numbers is also safe in floats.

A regrouping can go wrong in these ways, and there is a question for each:

    floor(i * 13 / 11)       -> floor(i * 1.1818)      a new rounding lands before a jump       `is_sensitive`
    (x / 32768) @ W          -> x @ (W / 32768)        a new constant leaves the fp16 range     `is_representable`
    sum(x / 1024) @ W        -> sum(x) @ (W / 1024)    an activation leaves the fp16 range      `may_rescale`
    (x - 1.7e9) / 300 @ W    -> x @ W' + b'            large terms cancel after their rounding  `is_moderate`
    (log(x) @ V) @ W         -> log(x) @ (V @ W)       inf - inf is no longer computed          `may_be_infinite`
    conv(x, [a, b])          -> conv(x, [a, b, 0])     an input's NaN reaches one more result   `may_spread_nan`

Activations are unknown. In a type with fp32's range or more, they are assumed to stay
within `HEADROOM` of 1, which leaves room for any factor within `HEADROOM` too. An fp16 activation may use its type's
whole range, so it grows only where the operators before it prove a bound.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator

import numpy as np
from onnx import TensorProto, helper

from onnxopt.analysis import walks
from onnxopt.analysis.attention import multiplies_activations
from onnxopt.graph import Array, Node, NotConstant, UnknownRank, Value, parameter
from onnxopt.graph.types import FLOATS
from onnxopt.ops import Family, Linearity, conv_geometry, operator, reduced_axes
from onnxopt.ops.crossing import chain
from onnxopt.symbolic import Dim, less_equal, product

HEADROOM = 2.0**40
_HALF_MAX = float(np.finfo(np.float16).max)
_HALF_SHRINK = 2.0**-4  # at this scale, fp16 values from 1e-3 up keep all their bits
_MODERATE: dict[int, float] = {TensorProto.FLOAT16: 2.0**3, TensorProto.BFLOAT16: 1.0, TensorProto.FLOAT: 2.0**8}
_MODERATE_DOUBLE = 2.0**20
_REACH = 64  # operators in a row that are searched for a jump, and values that are searched for a pole or a count
_MOST_VALUES = 4096  # values that are searched for a jump
_DEPTH = 8  # operators searched for a bound
_TILE_SPREAD = 3  # positions, for a convolution that has become a product with gathered tiles of 4 results

_PICKS = frozenset({
    "Abs", "Neg", "Relu", "Max", "Min", "Where", "GlobalMaxPool", "MaxPool", "ReduceMax", "ReduceMin", "TopK",
    "Compress", "GatherElements", "GatherND", "Pad", "Trilu", "DepthToSpace", "SpaceToDepth",
})  # fmt: skip
_CARRIERS = frozenset({
    "CastLike", "Dropout", "Scatter", "ScatterElements", "ScatterND", "BatchNormalization",
    "ai.onnx.ml::ArrayFeatureExtractor", "ai.onnx.ml::FeatureVectorizer", "ai.onnx.ml::Imputer",
    "ai.onnx.ml::Normalizer", "ai.onnx.ml::Scaler",
})  # fmt: skip
_WINDOWS = frozenset({"AveragePool", "Conv", "ConvTranspose", "LpPool", "com.microsoft::FusedConv"})
_OVER_ALL_POSITIONS = frozenset({
    "GlobalAveragePool", "GlobalLpPool", "GroupNormalization", "InstanceNormalization",
})  # fmt: skip
_LARGE_INTEGERS = (TensorProto.INT32, TensorProto.INT64, TensorProto.UINT32, TensorProto.UINT64)
_WITHIN_ONE = frozenset({"Cos", "Erf", "HardSigmoid", "Sigmoid", "Sin", "Softmax", "Softsign", "Tanh"})


class Unsafe(NotConstant):
    """A rewrite would lose accuracy. The rewrite engine takes this as a refusal."""


def has_fp32_range(dtype: int) -> bool:
    return dtype != TensorProto.FLOAT16


def rounds(node: Node) -> bool:
    """False if each result is some operand's element, up to its sign, or a zero."""
    if node.op in ("Resize", "Upsample"):
        return bool(node.attrs.get("mode", "nearest") != "nearest")
    return not operator(node).only_moves and node.op not in _PICKS


def _propagates(node: Node) -> bool:
    """Whether a node moves, maps or reduces its operands' elements, rather than mixing them by weights."""
    row = operator(node)
    return row.family is not Family.OTHER or bool(row.linearity) or not rounds(node) or node.op in _CARRIERS


# Sensitivity


def is_sensitive(value: Value) -> bool:
    """Whether a change in a value's last bit can change a later one by a whole step, as it can before a Floor.

    The search ends at a contraction or a normalization, whose own rounding is up to the runtime.
    """
    count = 0
    levels = walks.levels([value], lambda current: [each for use in current.uses for each in _carriers(*use)])
    for level in itertools.islice(levels, _REACH):
        count += len(level)
        if count > _MOST_VALUES:
            break
        if any(_jumps(reader, slot) for current in level for reader, slot in current.uses):
            return True
    return False


def _jumps(node: Node, slot: int) -> bool:
    """Whether a node is a step function of one of its float operands, or magnifies that operand's last bit."""
    if node.inputs[slot].dtype not in FLOATS or node is node.graph.sink:
        return False
    if node.op in ("Cast", "CastLike"):
        return slot == 0 and node.output.dtype not in FLOATS
    if node.op in ("Cos", "Sin", "Tan"):  # the error of a large angle stays, and the result is small
        return _grows_with_a_count(node.inputs[0])
    if node.op == "ai.onnx.ml::Imputer":  # which compares with a number, unless it replaces NaN
        return not math.isnan(node.attrs.get("replaced_value_float", 0))
    is_scale_of_sizes = node.op in ("Resize", "Upsample") and slot > 0
    return operator(node).jumps or is_scale_of_sizes


def _grows_with_a_count(value: Value) -> bool:
    """Whether a value is computed from a position, a timestep or a running sum, with no contraction between."""
    for current in itertools.islice(walks.reachable([value], _propagated_operands), _REACH):
        if current.dtype in _LARGE_INTEGERS or current.made_by("CumSum", "Range"):
            return True
    return False


def _propagated_operands(value: Value) -> list[Value]:
    node = value.producer
    if not node or node.op in _WITHIN_ONE or not _propagates(node):
        return []
    if node.op in ("Cast", "CastLike"):
        return [node.inputs[0]]
    return [operand for operand in node.inputs if operand.dtype in FLOATS]


def _carriers(node: Node, slot: int) -> Iterator[Value]:
    """The values that a change in an operand's last bit propagates to."""
    if node is node.graph.sink:
        if owner := node.graph.owner:
            yield from owner.outputs[slot : slot + 1] if owner.op == "If" else (*owner.outputs, *node.graph.inputs)
        return
    for body in node.subgraphs:
        yield from body.inputs
    if _propagates(node):
        yield from node.outputs


# Constants


def peak(array: Array) -> float:
    """The largest magnitude, which is NaN if any element is."""
    return float(np.abs(array).max(initial=0))


def is_ordinary(constant: Array) -> bool:
    """False if a constant is so large that it stands for infinity, as in a mask, and must meet no other."""
    return peak(constant) <= HEADROOM


def is_moderate(shift: Array, dtype: int) -> bool:
    """Whether a shift is small enough to be moved, dropped or multiplied out.

    A large shift may cancel a large mean, or absorb what it is added to. A moderate one costs a value of magnitude 1
    at most a third of its bits.
    """
    return peak(shift) <= _MODERATE.get(dtype, _MODERATE_DOUBLE)


def is_representable(exact: Array, dtype: int, axes: Iterable[int] = ()) -> bool:
    """Whether a new constant neither overflows in a type, nor underflows so far that it loses bits.

    An error is weighed against the largest element. In fp16 that goes for each slice along `axes` by itself, since
    the activations of one channel may be far larger than those of the next.
    """
    numpy_dtype = helper.tensor_dtype_to_np_dtype(dtype)
    with np.errstate(all="ignore"):
        size, error = np.abs(exact), np.abs(exact.astype(numpy_dtype) - exact)
    if not np.isfinite(error).all():
        return False
    slices = [
        tuple(other for other in range(exact.ndim) if other != axis) for axis in axes if not has_fp32_range(dtype)
    ]
    epsilon = float(np.finfo(numpy_dtype).eps)
    whole = tuple(range(exact.ndim))
    return all((error.max(rest) <= epsilon * size.max(rest)).all() for rest in slices or [whole])


# Activations


def may_rescale(node: Node, factor: float) -> bool:
    """Whether a node may work on, and give, values that are `factor` times what they are now."""
    factor = abs(factor)
    if not rounds(node):
        return True
    if has_fp32_range(node.output.dtype):
        return 1 / HEADROOM <= factor <= HEADROOM
    if factor <= 1:
        return factor >= _HALF_SHRINK
    return all(_bound(value) * factor <= _HALF_MAX for value in (node.inputs[0], node.output))


def cannot_overflow(value: Value) -> bool:
    """Whether a value stays finite, and so does any part of the sum that it is."""
    return has_fp32_range(value.dtype) or _bound(value) <= _HALF_MAX


def may_be_infinite(value: Value) -> bool:
    """Whether finite inputs can make a value infinite without any overflow: at a pole, or by an infinite constant.

    Regrouping a sum of such terms can turn a NaN into an infinity, and a weight of 0 does the reverse. The search
    ends at a contraction or a normalization.
    """
    if value.dtype not in FLOATS:
        return False
    for current in itertools.islice(walks.reachable([value], _sources_of_infinity), _REACH):
        if current.const and not np.isfinite(current.const.array()).all():
            return True
        if current.producer and _has_pole(current.producer):
            return True
    return False


def _sources_of_infinity(value: Value) -> list[Value]:
    node = value.producer
    if not node or node.op in _WITHIN_ONE or not _propagates(node):
        return []
    return [operand for operand in node.inputs if operand.dtype in FLOATS]


def _has_pole(node: Node) -> bool:
    if node.op in ("ReduceMax", "ReduceMin"):  # of no elements
        return not all(less_equal(1, node.inputs[0].shape[axis]) for axis in reduced_axes(node))
    if node.op not in ("Div", "Pow"):
        return node.op in ("Log", "Reciprocal", "ReduceLogSum")
    if not (second := node.inputs[1].const):
        return True
    return bool((second.array() == 0 if node.op == "Div" else second.array() < 0).any())


def _bound(value: Value, depth: int = _DEPTH) -> float:
    """A magnitude that no element exceeds, whatever the model's inputs; infinite where none is known."""
    if value.const:
        return peak(value.const.array().astype(np.float64))
    node = value.producer
    if not node or not depth:
        return math.inf

    def operand(slot: int) -> float:
        return _bound(node.inputs[slot], depth - 1) if node.input(slot) else 0

    match node.op:
        case op if op in _WITHIN_ONE:
            return 1
        case "Clip":
            return max(abs(float(parameter(node, limit, math.inf))) for limit in ("min", "max"))
        case "Add" | "Sub":
            return operand(0) + operand(1)
        case "Mul":
            return operand(0) * operand(1)
        case "Div" if divisor := node.inputs[1].const:
            least = float(np.abs(divisor.array()).min(initial=math.inf))
            return operand(0) / least if least else math.inf
        case "Concat":
            return max(map(operand, range(len(node.inputs))))
        case "MatMul":
            return _count(node.inputs[0].shape[-1:]) * operand(0) * operand(1)
        case "Conv":
            return _count(node.inputs[1].shape[1:]) * operand(0) * operand(1) + operand(2)
        case "ReduceSum":
            return _count(node.inputs[0].shape[axis] for axis in reduced_axes(node)) * operand(0)
    is_convex = operator(node).linearity is Linearity.AVERAGING and node.attrs.get("mode") != "cubic"
    return operand(0) if is_convex or node.op in ("Relu", "Neg", "Split", "MaxPool") else math.inf


def _count(dims: Iterable[Dim]) -> float:
    count = product(dims)
    return count if isinstance(count, int) else math.inf


# NaN and infinity in an input, which may stand for a pixel or a sample that is missing


def may_spread_nan(x: Value, positions: int) -> bool:
    """Whether it could show if a NaN or an infinity in x reached this many more positions along an axis.

    A rewrite does that where it multiplies by zeros that it has filled in, or mixes the positions of a tile.
    """
    return may_be_infinite(x) or bool(raw_inputs(x, positions))


def raw_inputs(x: Value, positions: int = 1) -> set[Value]:
    """The float inputs whose NaN reaches x before the model itself has spread it over this many positions."""
    return {source for source, spread in _spreads(x, positions).items() if spread < positions}


def float_inputs(x: Value) -> set[Value]:
    """The inputs whose NaN can get to x. Those of a Loop's body count too."""
    return set(_spreads(x, 0))


def _spreads(x: Value, limit: int) -> dict[Value, int]:
    """For each float input of x, by how many positions its NaN spreads on the way, up to a limit.

    The path that spreads it furthest counts, so in `x + conv(x)` that is the convolution.
    """
    furthest, pending = {x: 0}, [x]
    while pending:
        value = pending.pop()
        if not (node := value.producer):
            continue
        for operand in node.operands():
            if not _may_hold_nan(operand) or furthest.get(operand) == limit:
                continue
            spread = int(min(furthest[value] + _spread_by(node, operand), limit))
            if spread > furthest.get(operand, -1):
                furthest[operand] = spread
                pending.append(operand)
    return {value: spread for value, spread in furthest.items() if not value.producer and _may_hold_nan(value)}


def _may_hold_nan(value: Value) -> bool:
    return bool(value) and not value.const and (value.dtype in FLOATS or not value.dtype)


def _spread_by(node: Node, operand: Value) -> float:
    """How many more positions of a node's result are NaN than of its operand, along the axis with the most."""
    try:
        if node.op in _WINDOWS:
            return max(conv_geometry(node).spans) - 1 if operand is node.inputs[0] else math.inf
        is_summed_into_all_rows = node.op == "MatMul" and multiplies_activations(node) and operand is node.inputs[1]
        if node.op in _OVER_ALL_POSITIONS or is_summed_into_all_rows or _is_repeated_over_positions(node, operand):
            return math.inf
        if node.op == "MatMul" and node.inputs[0].const and chain(operand)[0].made_by("Gather"):
            return _TILE_SPREAD
    except (NotConstant, UnknownRank):
        pass
    return 0


def _is_repeated_over_positions(node: Node, operand: Value) -> bool:
    """Whether an operand is one number, or one for each channel of an image or a signal, such as a style's."""
    if operator(node).family is not Family.BROADCAST or operand.shape == node.output.shape:
        return False
    if product(operand.shape) == 1:
        return True
    is_by_channel = operand.rank == node.output.rank > 2 and product(operand.shape[2:]) == 1
    is_statistic_of_rows = bool(operand.producer and operator(operand.producer).family is Family.REDUCE)
    return is_by_channel and not (is_statistic_of_rows and operand.rank == 3)
