"""The values that grow with the size of an input, or with a count, and so overflow fp16 beyond the example sizes.

Each value gets a *degree* d: with n the length of a dynamic axis, or a count, its magnitude goes as n to the power d.
A sum over such an axis adds 1, a product adds its operands' degrees, and a bounded function starts again from 0.

    ReduceSum(x)          1     stays in fp32, and so does all that reads it
    ReduceSum(x) / n      0     the Div is the last node in fp32
    Softmax(s)           -1     its n elements add up to 1
    Softmax(s) @ v        0     so attention is converted, while `k.T @ v` has degree 1
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence

from onnxopt.analysis import walks
from onnxopt.analysis.attention import is_attention_product, is_in_attention
from onnxopt.analysis.loops import past_identities
from onnxopt.analysis.patterns import both_orders
from onnxopt.graph import Graph, Node, Value
from onnxopt.graph.types import FLOATS, bits
from onnxopt.ops import Family, operator
from onnxopt.ops.einsum import summed_terms
from onnxopt.precision.half.paths import (
    CONTRACTIONS,
    RUNNING,
    SCATTERS,
    between,
    exponent,
    fill_value,
    is_normalization,
    keeps_magnitude,
    moves,
    term_count,
)
from onnxopt.precision.half.recast import FLOAT, Edge
from onnxopt.symbolic import product

GROWS = "its values grow with the size of an input or with a count, beyond the range of fp16"
ACCUMULATES = "it adds up any number of terms"

_SAFE_DEGREE = 0.5  # the root of any length fits
_MANY_TERMS = 1 << 12
_NEGLIGIBLE = 1e-4  # a constant that is there as a zero, or as a guard

_BOUNDED = frozenset({
    "ArgMax", "ArgMin", "Asinh", "Atan", "ConstantOfShape", "Cos", "Equal", "Erf", "Exp", "GRU", "HardSigmoid", "Log",
    "LogSoftmax", "LSTM", "Mod", "RandomNormalLike", "RandomUniformLike", "ReduceLogSum", "RNN", "Sigmoid", "Sign",
    "Sin", "Softsign", "Tanh",
})  # fmt: skip
_COMPARISONS = ("Greater", "GreaterOrEqual", "Less", "LessOrEqual")
_PRODUCTS = ("Conv", "Einsum", "Gemm", "MatMul")
_TOTALS = ("ReduceL1", "ReduceProd", "ReduceSum", "ReduceSumSquare")
_NORMS = ("GlobalLpPool", "ReduceL2")
_MEANS = ("InstanceNormalization", "ReduceMean")  # ONNX does not say that their inner sums are taken in fp32


def growth(order: Sequence[Node]) -> dict[Node, str]:
    """The nodes to keep in fp32, each with its reason."""
    if not order:
        return {}
    degrees = _Degrees()
    degrees.visit(order[0].graph)
    states = between(lambda value: not value.producer and not value.const, _passes_on, degrees.averaged)
    return dict.fromkeys(states.nodes(), GROWS) | degrees.reasons


def growing_ends(graph: Graph) -> set[Value]:
    """The inputs and outputs that may be of any size."""
    degrees = _Degrees()
    degrees.visit(graph)
    ends = (*graph.inputs, *graph.outputs)
    return {value for value in ends if degrees.of(value) > _SAFE_DEGREE}


def _passes_on(node: Node) -> list[Value]:
    return [] if node.op in CONTRACTIONS else keeps_magnitude(node)


class _Degrees:
    def __init__(self) -> None:
        self.reasons: dict[Node, str] = {}
        self.averaged: list[Edge] = []
        """The operands that are divided by a count. An input that is one may be a sum from earlier runs."""
        self._degrees: dict[Value, float] = {}
        self._integral: set[Value] = set()
        """What is computed from integers, booleans and counts alone."""
        self._totals: set[Value] = set()
        """The integral values that come from a sum. The others are sizes and positions."""
        self._running: set[Value] = set()
        """What comes from a running sum."""
        self._tiny: set[Value] = set()
        """What has been divided by a count, and may be subnormal."""

    def of(self, value: Value) -> float:
        return self._degrees.get(value, 0)

    def visit(self, graph: Graph) -> None:
        for value in graph.inputs:
            if _is_count(value):
                self._degrees[value] = 1
                self._integral.add(value)
        for addition, state in _accumulators(graph):
            self._degrees[state] = 1
            self.reasons[addition] = ACCUMULATES
        for node in graph.sorted():
            for subgraph in node.subgraphs:
                self.visit(subgraph)
            if node.subgraphs:
                self._leave(node)
            elif node.outputs:
                self._learn(node)
                self._decide(node)

    def _leave(self, node: Node) -> None:
        """A node's results are the last outputs of its subgraphs, since a Loop's body gives its condition first."""
        for subgraph in node.subgraphs:
            for outer, inner in zip(reversed(node.outputs), reversed(subgraph.outputs), strict=False):
                self._degrees[outer] = max(self._degrees.get(outer, -math.inf), self.of(inner))

    def _is_integral(self, value: Value) -> bool:
        return bool(value.const) or value.dtype not in FLOATS or value in self._integral

    def _learn(self, node: Node) -> None:
        data = _data(node)
        results = node.outputs if moves(node) else node.outputs[:1]
        if all(map(self._is_integral, data)):
            self._integral.update(results)
        if node.op in _TOTALS or not self._totals.isdisjoint(data):
            self._totals.update(results)
        if node.op == "CumSum" or not self._running.isdisjoint(data):
            self._running.update(results)
        if degree := self._degree(node, data):
            self._degrees.update(dict.fromkeys(results, degree))

    def _decide(self, node: Node) -> None:
        operands = [value for value in node.inputs if value.dtype == FLOAT]
        factors = {"Mul": operands, "Div": operands[1:], "Reciprocal": operands}.get(node.op, [])
        counts = [value for value in factors if self._is_integral(value) and abs(self.of(value)) > _SAFE_DEGREE]
        if node.op == "Div" and counts:
            self.averaged.append((node, 0))
        elif node.op == "Mul" and counts and self.of(counts[0]) < 0 and counts[0] in self._tiny:
            self.averaged.append((node, int(node.inputs[0] is counts[0])))
        is_divided = node.op != "Mul" and bool(counts)
        reads_tiny = not self._tiny.isdisjoint(operands) and (node.op not in CONTRACTIONS or _sums_dynamic_axis(node))
        if (is_divided or reads_tiny) and self.of(node.output) < -_SAFE_DEGREE:
            self._tiny.update(node.outputs)
        is_large = any(self._as_term(value) > _SAFE_DEGREE for value in operands) or self.of(node.output) > _SAFE_DEGREE
        if _accumulates(node):
            self.reasons[node] = ACCUMULATES
        elif is_large or is_divided or reads_tiny:
            self.reasons.setdefault(node, GROWS)

    def _as_term(self, value: Value) -> float:
        """The degree of an addend. A size or a position counts as 0, as it is scaled to the data (see ALiBi)."""
        return 0 if self._is_integral(value) and value not in self._totals else self.of(value)

    def _degree(self, node: Node, data: Sequence[Value]) -> float:
        op, first = node.op, self.of(node.input(0))
        if (elements := node.output.type.data) is not None and all(isinstance(each, int) for each in elements):
            return 0
        if op in ("Range", "Shape", "Size"):
            return max(map(self.of, node.inputs)) if op == "Range" else 1
        if op in ("Hardmax", "OneHot", "Softmax"):
            return -1 if _has_dynamic_distribution(node) else 0
        if op == "LpNormalization":
            return -1 / float(node.attrs.get("p", 2)) if _has_dynamic_distribution(node) else 0
        if op in _COMPARISONS:  # positions against running durations: an alignment, which picks one term for each
            return -1 if not self._running.isdisjoint(data) and min(map(self.of, data)) > 0 else 0
        if op in _BOUNDED or is_normalization(node):
            return 0
        if _has_ceiling(node):
            return min(max(map(self.of, data[:1] if op == "Clip" else data)), 0)
        if power := exponent(node):
            return first * power
        if op in ("And", "Mul"):
            return _times(map(self.of, data))
        if op == "Div":
            return _times([first, -self.of(node.inputs[1])])
        if op in _PRODUCTS:
            factors = node.inputs if op == "Einsum" else node.inputs[:2]
            degree = sum(map(self.of, factors)) + _sums_dynamic_axis(node) + self._sums_across(node)
            return max([degree, *(self._as_term(bias) for bias in node.inputs[len(factors) :] if bias)])
        if op in (*_TOTALS, *RUNNING, *_NORMS):
            terms = 2 * first if op == "ReduceSumSquare" else first
            return terms + (not isinstance(term_count(node), int)) * (0.5 if op in _NORMS else 1)
        if op in SCATTERS and node.attrs.get("reduction") == "add":
            return max(first, self.of(node.inputs[2]) + (not isinstance(term_count(node), int)))
        weigh = self.of if node.output in self._integral else self._as_term
        return max((weigh(value) for value in data if not _is_negligible(value)), default=0)

    def _sums_across(self, node: Node) -> bool:
        """Whether a MatMul sums probabilities along another axis than the one on which they add up to 1."""
        if node.op != "MatMul" or not _sums_dynamic_axis(node):
            return False
        for value, summed in zip(node.inputs, (-1, -2), strict=True):
            shape, swap = value.type.shape or (), value.made_by("Transpose")
            softmax = (swap.inputs[0] if swap else value).made_by("Softmax")
            if softmax and len(shape) >= 2 and self.of(value) < 0:
                axis = summed % len(shape)
                axis = swap.attrs.get("perm", range(len(shape))[::-1])[axis] if swap else axis
                return bool(axis != softmax.attrs.get("axis", -1) % len(shape))
        return False


def _times(degrees: Iterable[float]) -> float:
    """The degree of a product. A sum divided by a count is a mean, of degree 0, however many axes each one covers."""
    degrees = list(degrees)
    return 0 if max(degrees) >= 1 and min(degrees) <= -1 else sum(degrees)


def _data(node: Node) -> Sequence[Value]:
    """The operands whose magnitudes reach the result."""
    if node.op == "Where":
        return node.inputs[1:]
    if operator(node).family is Family.BROADCAST or node.op in ("Concat", *CONTRACTIONS):
        return [value for value in node.inputs if value]
    if "::" in node.op:
        return [value for value in node.inputs if value.dtype in FLOATS]
    return node.inputs[::2] if node.op in SCATTERS else node.inputs[:1]


def _is_negligible(value: Value) -> bool:
    if value.const and value.const.size > 1:
        return False
    number = fill_value(value)
    return number is not None and abs(number) <= _NEGLIGIBLE


def _has_ceiling(node: Node) -> bool:
    if node.op == "Clip":
        return bool(node.input(2).const and node.input(1)) or {"min", "max"} <= node.attrs.keys()
    return node.op == "Min" and any(value.const for value in node.inputs)


def _has_dynamic_distribution(node: Node) -> bool:
    shape = node.output.type.shape
    if not shape:
        return True
    flattens = node.op in ("Hardmax", "Softmax") and node.graph.opset < 13
    axis = node.attrs.get("axis", 1 if flattens else -1)
    return not isinstance(product(shape[axis:]) if flattens else shape[axis], int)


def _is_long(node: Node) -> bool:
    count = term_count(node)
    return not isinstance(count, int) or count > _MANY_TERMS


def _accumulates(node: Node) -> bool:
    """Whether it adds up many terms inside. The kernels of attention do that in fp32."""
    if node.op == "Softmax":
        return bool(node.output.type.shape) and _has_dynamic_distribution(node) and not is_in_attention(node)
    return node.op in (*_MEANS, *_NORMS, *RUNNING) and _is_long(node) and not _is_group_norm(node)


def _is_group_norm(node: Node) -> bool:
    """Exporters write one between two Reshapes. TensorRT fuses the three, with fp32 sums, unless a Cast parts them."""
    return node.op == "InstanceNormalization" and node.inputs[0].made_by("Reshape") is not None


def _sums_dynamic_axis(node: Node) -> bool:
    """Whether a contraction sums over a dynamic axis. An attention head's width never counts as one."""
    terms = summed_terms(node)
    if terms is None or isinstance(terms, int):
        return False
    gives_scores = is_attention_product(node) and not node.inputs[0].made_by("Softmax", "Where")
    return not (gives_scores and not isinstance((node.output.type.shape or (None,))[-1], int))


def _is_count(value: Value) -> bool:
    """Whether an input counts something: an integer for each item of a batch, or a number that grows and divides."""
    is_integer = value.dtype not in FLOATS and bits(value.dtype) > 8
    shape = value.type.shape
    is_single = shape is not None and all(dim == 1 for dim in shape[1:])
    if value.const or not (is_integer or is_single):
        return False
    return (is_integer and is_single) or _divides(value, is_integer)


def _divides(value: Value, is_count: bool) -> bool:
    """Whether a value becomes a divisor with no reduction on the way. A float must also have something added."""
    reached = [(value, is_count)]
    for current, counts in reached:
        for reader, slot in current.uses:
            if counts and (reader.op, slot) in (("Div", 1), ("Reciprocal", 0)):
                return True
            is_step = reader.op in ("Add", "Clip", "Max") or (moves(reader) and not slot)
            step = (reader.output, counts or reader.op == "Add") if is_step else None
            if step and step not in reached:
                reached.append(step)
    return False


def _accumulators(graph: Graph) -> Iterator[tuple[Node, Value]]:
    """Each `output = input + term` whose term, unlike a residual branch, does not read that input."""
    for result in map(past_identities, graph.outputs):
        if result.dtype == FLOAT and (addition := result.made_by("Add")):
            for state, term in both_orders(addition):
                is_alike = len(state.type.shape or ()) == len(result.type.shape or ())
                if state in graph.inputs and is_alike and term.producer and not _depends_on(term, state):
                    yield addition, state


def _depends_on(value: Value, source: Value) -> bool:
    return source in walks.reachable(
        [value], lambda each: [] if each.made_by("Shape", "Size") else walks.operands(each)
    )
