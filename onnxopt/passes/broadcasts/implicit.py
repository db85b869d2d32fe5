"""A repeat goes into the operator that reads it. What the other operands do not vary along is repeated afterwards."""

from __future__ import annotations

from collections.abc import Iterator

from onnxopt.analysis.attention import is_in_attention
from onnxopt.graph import Node, NotConstant, Value
from onnxopt.layout import Shuffle
from onnxopt.layout.labels import Blocked
from onnxopt.ops import Family
from onnxopt.ops.crossing import cross
from onnxopt.ops.table import maps_elements, operators_of
from onnxopt.passes.broadcasts.repetition import WOULD_UNFUSE, Repetition
from onnxopt.passes.rules import Refusal, Rewrite, Rewriter, rule
from onnxopt.passes.shape_nodes import computed
from onnxopt.passes.shuffles.chains import restored, shuffled, viewed
from onnxopt.symbolic import Shape

_ELEMENTWISE = tuple(op for op in operators_of(Family.UNARY, Family.BROADCAST) if op != "PRelu")
"""PRelu broadcasts only its slope."""
_BROADCASTING_OPSET = 8
_NO_REPEAT = Refusal("it reads no repeated value")


@rule(*_ELEMENTWISE)
def expand_afterwards(node: Node, rw: Rewriter) -> Rewrite | Iterator[Rewrite]:
    """f(expand(x, shape), y) -> expand(f(x, y), shape), for an elementwise f. Often nothing is then left to expand.

    This holds even where only a run can tell which axes are stretched. A ConstantOfShape is an expanded number.
    """
    expanded = [value for value in node.inputs if value.made_by("Expand", "ConstantOfShape")]
    expanded = [value for value in dict.fromkeys(expanded) if maps_elements(node, value)]
    if not expanded or node.output.type.data is not None:
        return _NO_REPEAT
    return (_expanded_afterwards(rw, node, value) for value in expanded)


def _expanded_afterwards(rw: Rewriter, node: Node, value: Value) -> Value:
    assert value.producer is not None
    if value.made_by("Expand"):
        x, shape = value.producer.inputs
    else:
        fill = value.producer.attrs.get("value")
        x = rw.constant(fill.array().reshape(())) if fill else rw.scalar(0, value.dtype)
        (shape,) = value.producer.inputs
    result = rw.like(node, *(x if operand is value else operand for operand in node.inputs)).output
    return result if result.shape == node.output.shape else rw.op("Expand", result, shape)


@rule("MatMul", *_ELEMENTWISE, enables=("broadcasts",))
def read_without_copies(node: Node, rw: Rewriter) -> Rewrite | Iterator[Rewrite]:
    """f(s(repeat(x)), y) -> t(f(s'(x), u(y))), where the copies get axes of their own, which f broadcasts along."""
    repeated = [(slot, found) for slot, value in enumerate(node.inputs) if (found := Repetition.of(value))]
    if not repeated or rw.opset < _BROADCASTING_OPSET or node.output.type.data is not None:
        return _NO_REPEAT
    if not rw.target.broadcasts_in_attention and is_in_attention(node):
        return WOULD_UNFUSE
    return (_without_copies(rw, node, slot, repetition) for slot, repetition in repeated)


def _without_copies(rw: Rewriter, node: Node, slot: int, repetition: Repetition) -> Rewrite:
    value = node.inputs[slot]
    if node.op != "MatMul" and not maps_elements(node, value):
        return Refusal("the repeated value is a parameter there")
    if node.op == "MatMul" and min(operand.rank for operand in node.inputs) < 2:
        return Refusal("it multiplies a vector")
    try:
        runs = repetition.runs()
        if node.op == "MatMul" and any(run.repeats for run in runs[-1 - slot]):
            return Refusal("it sums over the copies")
        apart = Shuffle.reshape(value.shape, tuple(run.size for axis in runs for run in axis))
        (*views, result_view), emit, _ = cross(node, slot, apart)
        own_view = views[slot]
        assert own_view is not None
        assert result_view is not None
        compact = shuffled(rw, repetition.source, repetition.without_copies(own_view))
    except Blocked as cause:
        return Refusal(str(cause))
    operands = [
        compact if (operand, view) == (value, own_view) else viewed(rw, operand, view)
        for operand, view in zip(node.inputs, views, strict=True)
    ]
    result = _broadcast_to(rw, emit(rw, operands)[0], result_view.target)
    return restored(rw, result, result_view)


def _broadcast_to(rw: Rewriter, x: Value, shape: Shape) -> Value:
    """x with its unit axes stretched to a shape, up to leading unit axes."""
    rank = max(x.rank, len(shape))
    have, want = ((1,) * (rank - len(dims)) + dims for dims in (x.shape, shape))
    if have == want:
        return x
    if any(old not in (1, new) for old, new in zip(have, want, strict=True)):
        raise NotConstant("only a run can tell which axes are stretched")
    sizes = [1 if old == new else new for old, new in zip(have, want, strict=True)]
    return rw.op("Expand", x, computed(rw, sizes, x))
