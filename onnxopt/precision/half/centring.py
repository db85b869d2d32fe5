"""The values that may have a large mean and a small spread, which 16 bits would round to one number.

A latitude of 37.77 ± 0.03 is rounded in steps of 0.03, and generated inputs never show it. What does show it is the
shift that takes the mean away, be it a Sub, a BatchNormalization or the bias that one was folded into:

    (x - 37.77) / 0.03      a shift of 1,259 in the units of the result

Arithmetic that centres an input stays in fp32 whatever its shift, since that only moves a cast. A contraction stays
in fp32 only for a large one.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from onnxopt.graph import Array, Node, Value
from onnxopt.graph.types import FLOATS
from onnxopt.ops import Family, Linearity, operator
from onnxopt.precision.half.masks import only_softmaxed
from onnxopt.precision.half.paths import CONTRACTIONS, fill_value, is_normalization, rearranges
from onnxopt.precision.half.recast import FLOAT, Edge

LARGE_MEAN = "its values may have a large mean or size, beside which 16 bits would lose their spread"
_CENTRES = "it centres or scales an input, which must not be rounded before"

_LARGE_AT_INPUT, _LARGE_INSIDE = 2.0**4, 2.0**7  # shifts that cost a spread of 1 about 0.5% and 4% in fp16
_SMALL_GAIN = 2.0**-12  # it is there for an input of thousands
_BIAS_SLOTS = {"Conv": 2, "ConvTranspose": 2, "Gemm": 2, "GRU": 3, "LSTM": 3, "RNN": 3}
_SHIFTS = ("Add", "Sub", "Sum")


def centring(order: Sequence[Node]) -> dict[Node, str]:
    """The nodes to keep in fp32, each with its reason."""
    inputs = {value for node in order[:1] for value in node.graph.inputs if not _constant(value)}
    raw, masks = _raw_values(order, inputs), only_softmaxed(order)
    measured = _raw_values(order, {value for value in inputs if value.dtype in FLOATS})
    reasons: dict[Node, str] = {}
    for node in order:
        activations = _activations(node)
        if not activations or not node.outputs or (node.op in _SHIFTS and _is_masking(node, raw, masks)):
            continue
        if _shifts_far(node, raw) or (_is_first(node, measured) and _shrinks(node)):
            reasons |= dict.fromkeys([node, *_before(node, raw), *_after(node)], LARGE_MEAN)
        elif raw.issuperset(activations) and not measured.isdisjoint(activations) and _centres(node):
            gains = [each for each in _after(node) if each.op in ("Div", "Mul")]
            reasons = dict.fromkeys([node, *_before(node, raw), *gains], _CENTRES) | reasons
    return reasons


def _is_masking(node: Node, raw: set[Value], masks: set[Edge]) -> bool:
    """Whether it computes or adds a Softmax's mask. The bias of a model's only layer does not count as one."""
    if (node, 0) in masks and node.output not in raw:
        return not any(each.op in CONTRACTIONS and _is_first(each, raw) for each in _before(node, raw))
    *_, last = (node, *_after(node))
    return any(reader.op != "Softmax" and (reader, slot) in masks for reader, slot in last.output.uses)


def _shifts_far(node: Node, raw: set[Value]) -> bool:
    shift = np.nan_to_num(_shift(node).astype(np.float64), posinf=0, neginf=0)
    if _peak(shift) > (_LARGE_AT_INPUT if node.output in raw else _LARGE_INSIDE):
        return True
    # A mean that was folded through the first layer's weights shows in the bias of most filters.
    is_folded = _common_shift(node) is None and shift.size > 0 and np.square(shift).mean() > _LARGE_AT_INPUT**2
    return bool(is_folded) and any(_is_first(each, raw) for each in (node, *_before(node, raw)))


def _common_shift(node: Node) -> float | None:
    """The scalar that a node adds to all channels, if any. A mean folded through weights differs by channel."""
    is_bias = any(value.made_by(*CONTRACTIONS) for value in node.inputs)
    has_one_filter = is_bias and (node.output.type.shape or ())[-1:] == (1,)
    if node.op not in ("Add", "Sub") or has_one_filter:
        return None
    first, second = map(fill_value, node.inputs)
    return first if second is None else -second if node.op == "Sub" else second


def _activations(node: Node) -> list[Value]:
    return [value for value in node.inputs if value.dtype == FLOAT and not _constant(value)]


def _constant(value: Value) -> bool:
    return bool(value.const or value.default)


def _array(value: Value) -> Array | None:
    tensor = value.const or value.default
    return tensor.array() if tensor else None


def _is_light(node: Node) -> bool:
    row = operator(node)
    is_elementwise = row.family is not Family.OTHER or node.op in ("BatchNormalization", "ai.onnx.ml::Imputer")
    return is_elementwise or bool(row.linearity) or rearranges(node)


def _raw_values(order: Sequence[Node], inputs: set[Value]) -> set[Value]:
    """Some inputs, and what is computed from them with no contraction on the way."""
    raw, mixed = set(inputs), set[Value]()
    for node in order:
        data = _activations(node) or node.inputs[:1]
        if node.op in ("Constant", "Range", "Shape", "Size"):
            continue
        if not _is_light(node) or not mixed.isdisjoint(data) or _is_lookup(node):
            mixed.update(node.outputs)
        elif not raw.isdisjoint(data):
            raw.update(node.outputs)
    return raw


def _is_lookup(node: Node) -> bool:
    return node.op == "Gather" and _constant(node.inputs[0])


def _is_first(node: Node, raw: set[Value]) -> bool:
    return bool(node.inputs) and not raw.isdisjoint(_activations(node)[:1])


def _centres(node: Node) -> bool:
    if node.op in ("Add", "Sum"):
        return any(_constant(value) or value.made_by("Neg") for value in node.inputs)
    return node.op in ("BatchNormalization", "Log", "Sub") or is_normalization(node)


def _shift(node: Node) -> Array:
    """The constant that a node adds, after the constant gains that follow it."""
    if node.op == "BatchNormalization":
        scale, bias, mean, variance = map(_array, node.inputs[1:5])
        if scale is None or bias is None or mean is None or variance is None:
            return np.zeros(0)
        deviation = np.sqrt(np.abs(variance) + node.attrs.get("epsilon", 1e-5))
        return np.asarray(np.maximum(np.abs(scale * mean / deviation), np.abs(bias)))
    biases = [node.input(_BIAS_SLOTS[node.op])] if node.op in _BIAS_SLOTS else []
    terms = node.inputs if node.op in _SHIFTS else biases
    shift = next((array for array in map(_array, terms) if array is not None), None)
    if shift is None:
        return np.zeros(0)
    for reader in _after(node):
        if (gain := _gain(reader)) is not None:
            is_by_element = gain.size == shift.size
            shift = shift.reshape(-1) * gain.reshape(-1) if is_by_element else shift * _peak(gain)
    return shift


def _peak(array: Array) -> float:
    return float(np.abs(array).max(initial=0, where=np.isfinite(array)))


def _gain(node: Node) -> Array | None:
    """The constant by which a node multiplies its operand."""
    if node.op == "Mul":
        return next((array.astype(np.float64) for array in map(_array, node.inputs) if array is not None), None)
    if node.op == "Div" and (divisor := _array(node.inputs[1])) is not None:
        return np.divide(1, divisor, out=np.zeros(divisor.shape), where=divisor != 0, dtype=np.float64)
    return None


def _shrinks(node: Node) -> bool:
    """Whether a node has only tiny weights for some feature of its operand, which must then be large."""
    gains = _gain(node)
    if node.op in ("Gemm", "MatMul") and (weights := _array(node.inputs[1])) is not None and weights.ndim == 2:
        gains = np.abs(weights).max(0 if node.attrs.get("transB") else 1, initial=0)
    return gains is not None and bool(((gains != 0) & (np.abs(gains) < _SMALL_GAIN)).any())


def _keeps_mean(node: Node) -> bool:
    """Whether a large mean in its one activation gives one in its result."""
    is_affine = node.op in (*_SHIFTS, "BatchNormalization", "Div", "Mul", "Neg")
    keeps = is_affine or rearranges(node) or operator(node).linearity >= Linearity.POSITIVE
    return keeps and (len(_activations(node)) == 1 or node.op == "Concat")


def _before(node: Node, raw: set[Value]) -> list[Node]:
    """The nodes through which a mean reaches a node: back to an input, or through at most one contraction."""
    found: dict[Node, None] = {}
    raises_mean = (_common_shift(node) or 0) > 0
    worklist = [(value, node.op in CONTRACTIONS or raises_mean) for value in _activations(node)]
    while worklist:
        value, has_contracted = worklist.pop()
        if not (maker := value.producer) or maker in found:
            continue
        contracts = maker.op in CONTRACTIONS and not has_contracted and len(_activations(maker)) == 1
        if value in raw or contracts or _keeps_mean(maker):
            found[maker] = None
            worklist += [(operand, has_contracted or contracts) for operand in _activations(maker)]
    return list(found)


def _after(node: Node) -> Iterator[Node]:
    """The chain of nodes that only shift, scale or move its result."""
    while node.outputs and (reader := node.output.sole_consumer) and reader.op != "Concat" and _keeps_mean(reader):
        yield reader
        node = reader
