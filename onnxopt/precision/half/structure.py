"""The nodes that must stay in fp32 because of how they are wired, whatever values the example inputs gave them.

Generated inputs are never silent, and never reach position 4,000, so no measurement on them shows these faults:

    x / (max|x| + 1e-8)         the guard is 0 in fp16, and silence gives NaN
    cos(position * frequency)   positions are 4 apart from 4,096 on, and the angle is lost
    nms(box + class * 4096)     the moved corners collapse
    log(1 + exp(x))             the exponential overflows from x = 11.1 on

Keeping one node is not enough, since the cast after it does the same harm. So each protection is a *path*: from a
source that makes a fragile value, through the nodes that carry it along, to the operand that depends on it. The first
example's path starts at the Add and ends at the Div's divisor. A contraction with learned weights carries nothing,
which keeps the paths short and the heavy work in 16 bits. Sums of any length and values with a large mean have modules
of their own, `growth` and `centring`.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

from onnxopt.analysis import walks
from onnxopt.graph import Node, Value
from onnxopt.graph.types import FLOATS
from onnxopt.ops import Family, operator
from onnxopt.ops.einsum import summed_terms
from onnxopt.precision.half.centring import centring
from onnxopt.precision.half.growth import growth
from onnxopt.precision.half.paths import (
    BOUNDING,
    CONTRACTIONS,
    POOLING,
    SUMS,
    between,
    casts_large_integers,
    exponent,
    fill_value,
    inverts,
    keeps_magnitude,
    moves,
    rearranges,
    term_count,
)
from onnxopt.precision.half.recast import FLOAT, Edge

POSITIONS = "it holds positions or sizes, which 16 bits would round"
_STATISTICS = "it computes or applies a normalization's statistics"
_GUARD = "it keeps a divisor, logarithm or root away from zero"
_EXTREMES = "its values can leave the range of 16 bits before a division, logarithm or root brings them back"

_MARGIN = 2.0**-7  # below this, 1 - margin is 1 in bf16 or close to it, and margin² is subnormal in fp16
_FEW_TERMS = 4  # a contraction of no more is an outer product, or a map of coordinates

_BIASED = ("BatchNormalization", "Conv", "Gemm")  # an added constant may have been folded into their third input
_EXPONENTIALS = ("Exp", "Sigmoid", "Softmax", "Softplus", "Tanh")
_PERIODIC = ("Cos", "Mod", "Sin", "Tan")
_STEPS = ("Ceil", "Equal", "Floor", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Round")
_COORDINATE_SLOTS = {
    "AffineGrid": (0,),
    "DeformConv": (2,),
    "GridSample": (1,),
    "MaxRoiPool": (1,),
    "NonMaxSuppression": (0,),
    "OneHot": (0, 1),
    "Range": (0, 1, 2),
    "Resize": (1, 2),
    "RoiAlign": (1,),
    "Upsample": (1,),
}


def protected(order: Sequence[Node]) -> dict[Node, str]:
    """The nodes to keep in fp32, each with its reason."""
    protections = (
        (_statistics(order), _STATISTICS),
        (_guards(order), _GUARD),
        (_extremes(order), _EXTREMES),
        (_angles(order), POSITIONS),
        (_steps(order), POSITIONS),
        (_coordinates(order), POSITIONS),
        (_overlaps(order), POSITIONS),
    )
    reasons = {node: reason for nodes, reason in reversed(protections) for node in nodes}  # the first reason wins
    return growth(order) | centring(order) | reasons


def _singular_operands(order: Sequence[Node]) -> Iterator[Edge]:
    """The operands near whose zero, or whose one, a result is infinite or infinitely steep."""
    for node in order:
        if node.op == "Div":
            yield node, 1
        elif node.op in ("Atanh", "Log", "ReduceLogSum") or ((power := exponent(node)) and power < 1):
            yield node, 0


# Statistics


def _statistics(order: Sequence[Node]) -> Iterator[Node]:
    """The nodes from a sum of squares to the first that applies it to the data."""
    statistics: set[Value] = set()
    for node in order:
        operands = [value for value in node.inputs if value.dtype == FLOAT and not value.const]
        read = [value for value in operands if value in statistics]
        if node.op in ("LpNormalization", "MeanVarianceNormalization"):  # runtimes compute these in the data's type
            yield node
        elif node.op in ("ReduceSumSquare", "ReduceL2") or (exponent(node) == 2 and _is_summed(node.output)):
            statistics.add(node.output)
            yield node
        elif read and node.op not in CONTRACTIONS and node.outputs:
            if len(read) == len(operands) or node.output.type.shape == read[0].type.shape:
                statistics.update(node.outputs)
            yield node


def _is_summed(value: Value) -> bool:
    while (reader := value.sole_consumer) and moves(reader):
        value = reader.output
    return any(reader.op in SUMS for reader in value.consumers)


# Guards


def _guards(order: Sequence[Node]) -> list[Node]:
    """From a margin to the singularity that it avoids, and from the huge inverse of a margin to where it is applied."""
    guarded = between(_is_guarded, _keeps_margin, _singular_operands(order))
    inverses = [node.output for node in guarded.ends if inverts(node)]
    return [*guarded.nodes(), *_until_applied(inverses)]


def _is_guarded(value: Value) -> bool:
    """Whether it is bounded or offset by a number that is very close to 0, 1 or -1."""
    if not (node := value.made_by(*BOUNDING, *_BIASED)):
        return False
    operands = node.inputs[2:3] if node.op in _BIASED else node.inputs
    bounds = [*map(fill_value, operands), node.attrs.get("min"), node.attrs.get("max")]
    return any(0 < min(abs(bound), abs(1 - abs(bound))) < _MARGIN for bound in bounds if bound is not None)


def _keeps_margin(node: Node) -> list[Value]:
    if node.op == "Div" or (exponent(node) or 0) > 0:
        return node.inputs[:1]
    is_arithmetic = node.op in (*BOUNDING, *POOLING, "Abs", "Mul", "Neg", "Relu")
    return node.inputs if is_arithmetic or operator(node).family is Family.REDUCE or rearranges(node) else []


def _until_applied(factors: list[Value]) -> set[Node]:
    """The readers of some factors, followed for as long as they only rearrange or rescale them."""

    def later(node: Node) -> list[Node]:
        operands = {value for value in _keeps_margin(node) if value.dtype == FLOAT and not value.const}
        return walks.readers(node) if len(operands) == 1 or rearranges(node) else []

    return set(walks.reachable((reader for factor in factors for reader in factor.consumers), later))


# Extremes


def _extremes(order: Sequence[Node]) -> list[Node]:
    """From an exponential, a square or a sum of any length, up to the node that undoes its growth or decay."""
    dividends = [(node, 0) for node in order if node.op == "Div" and not node.inputs[1].const]
    return between(_is_extreme, keeps_magnitude, [*_singular_operands(order), *dividends]).nodes()


def _is_extreme(value: Value) -> bool:
    if not (node := value.producer):
        return False
    is_dynamic_sum = node.op in ("ReduceL1", "ReduceSum") and not isinstance(term_count(node), int)
    return is_dynamic_sum or node.op in _EXPONENTIALS or exponent(node) == 2


# Positions


def _angles(order: Sequence[Node]) -> list[Node]:
    """From a position, or a table of angles, up to a periodic function. A float's absolute error grows with it."""

    def is_source(value: Value) -> bool:
        lookup = value.made_by("Gather", "Slice")
        return _may_be_position(value) or bool(lookup and lookup.inputs[0].const)

    sinks = [(node, 0) for node in order if node.op in _PERIODIC]
    return between(is_source, _keeps_position, sinks).nodes()


def _steps(order: Sequence[Node]) -> list[Node]:
    """From a position up to a rounding or a comparison, which must tell it from its neighbours."""
    steps = (node for node in order if node.op in _STEPS or (node.op == "Cast" and node.output.dtype not in FLOATS))
    sinks = [(node, slot) for node in steps for slot in range(len(node.inputs))]
    return between(_may_be_position, _keeps_position, sinks).nodes()


def _may_be_position(value: Value) -> bool:
    if value.const:
        return False
    if not (node := value.producer):
        return True  # an input may be a position or a time, though it is a float
    return node.op in ("CumSum", "Range") or casts_large_integers(node)


def _is_light(value: Value) -> bool:
    return not value.producer or bool(_keeps_position(value.producer))


def _coordinates(order: Sequence[Node]) -> list[Node]:
    """All the arithmetic between the last contraction and an operand that is a box, a grid or a size."""
    sinks = [(node, slot) for node in order for slot in _COORDINATE_SLOTS.get(node.op, ())]
    paths = between(_is_light, _keeps_position, sinks)
    ends = [node for node in paths.ends if node.op not in ("Resize", "Upsample")]  # their scales are fp32 in any case
    return paths._replace(ends=ends).nodes()


def _overlaps(order: Sequence[Node]) -> list[Node]:
    """An intersection over union, with all the arithmetic on its boxes and what compares it.

    It is a quotient of which the numerator comes from `min(a, b) - max(c, d)`, the overlap of two intervals.
    """

    def is_overlap(value: Value) -> bool:
        difference = value.made_by("Sub")
        return bool(difference and difference.inputs[0].made_by("Min") and difference.inputs[1].made_by("Max"))

    ratios = between(is_overlap, _keeps_position, [(node, 0) for node in order if node.op == "Div"]).ends
    paths = between(_is_light, _keeps_position, [(node, slot) for node in ratios for slot in (0, 1)])
    return [*paths.nodes(), *(reader for node in ratios for reader in node.output.consumers if reader.op in _STEPS)]


def integer_arithmetic(order: Sequence[Node], from_shapes: Collection[Value]) -> set[Node]:
    """The arithmetic on integers that were cast to floats, before it meets any data. They may be of any size.

    `from_shapes` values follow from shapes and constants alone.
    """
    integral: set[Value] = set()
    sinks: list[Edge] = []
    for node in order:
        operands = [
            value for value in node.inputs if value.dtype == FLOAT and not (value.const or value in from_shapes)
        ]
        if casts_large_integers(node):
            integral.add(node.output)
        elif operands and integral.issuperset(operands) and _keeps_position(node):
            integral.update(node.outputs)
            if not rearranges(node):
                sinks += [(node, slot) for slot in range(len(node.inputs))]
    return set(between(integral.__contains__, _keeps_position, sinks).nodes())


def _keeps_position(node: Node) -> list[Value]:
    if node.op in ("Cos", "Sin"):  # the result is small, whatever the angle
        return []
    is_elementwise = operator(node).family in (Family.UNARY, Family.BROADCAST, Family.REDUCE)
    is_light = is_elementwise or rearranges(node) or node.op in ("CumSum", "Resize", "Upsample")
    has_few_terms = isinstance(terms := summed_terms(node), int) and terms <= _FEW_TERMS
    return node.inputs if is_light or has_few_terms else []
