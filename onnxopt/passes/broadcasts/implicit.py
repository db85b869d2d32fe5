"""Lets an operator broadcast a value itself, so that the repeated copy is never made."""

from __future__ import annotations

from collections.abc import Iterator

from onnxopt.analysis.attention import is_in_attention
from onnxopt.graph import Node, NotConstant, Value
from onnxopt.layout import Shuffle
from onnxopt.layout.labels import Blocked
from onnxopt.ops import Family
from onnxopt.ops.crossing import chain, cross
from onnxopt.ops.table import maps_elements, operators_of
from onnxopt.passes.broadcasts.repetition import WOULD_UNFUSE, Repetition
from onnxopt.passes.rules import Refusal, Rewrite, Rewriter, rule
from onnxopt.passes.shape_nodes import computed
from onnxopt.passes.shuffles.chains import restored, shuffled, viewed
from onnxopt.symbolic import Shape, product

_ELEMENTWISE = tuple(op for op in operators_of(Family.UNARY, Family.BROADCAST) if op != "PRelu")
"""PRelu broadcasts only its slope."""
_BROADCASTING_OPSET = 8
_NO_REPEAT = Refusal("it reads no repeated value")
_HEAD_AXIS = 1


@rule(*_ELEMENTWISE)
def expand_afterwards(node: Node, rw: Rewriter) -> Rewrite | Iterator[Rewrite]:
    """f(expand(x, shape), y) -> expand(f(x, y), shape), for an elementwise f. Often nothing is then left to expand.

    This holds even where only a run can tell which axes are expanded. A ConstantOfShape is an expanded number.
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
    """x with its unit axes expanded to a shape, up to leading unit axes."""
    rank = max(x.rank, len(shape))
    have, want = ((1,) * (rank - len(dims)) + dims for dims in (x.shape, shape))
    if have == want:
        return x
    if any(old not in (1, new) for old, new in zip(have, want, strict=True)):
        raise NotConstant("only a run can tell which axes are expanded")
    sizes = [1 if old == new else new for old, new in zip(have, want, strict=True)]
    return rw.op("Expand", x, computed(rw, sizes, x))


def _own_batch_axes(x: Value, other: Value) -> list[int]:
    """The batch axes of one operand along which the other is broadcast."""
    others = (1,) * x.rank + other.shape
    return [axis for axis in range(x.rank - 2) if x.shape[axis] != 1 and others[axis - x.rank] == 1]


def _into_free_axis(x: Value, slot: int, axes: list[int], keeps_rank: bool) -> Shuffle:
    """The shuffle that merges some batch axes into the rows of a left operand, or the columns of a right one."""
    batch = [[] if axis in axes else [axis] for axis in range(x.rank - 2) if keeps_rank or axis not in axes]
    matrix = [[x.rank - 2], [x.rank - 1]]
    matrix[slot] = [*axes, *matrix[slot]]
    groups = [*batch, *matrix]
    moved = Shuffle.transpose(x.shape, tuple(axis for group in groups for axis in group))
    return moved._replace(target=tuple(product(x.shape[axis] for axis in group) for group in groups))


@rule("MatMul")
def batch_into_rows(node: Node, rw: Rewriter) -> Rewrite | Iterator[Rewrite]:
    """x[.., g, m, k] @ y[.., 1, k, n] -> reshape(x[.., g m, k] @ y[.., k, n]), and likewise into columns.

    That reads y once, and not g times.
    """
    if any(value.const or value.rank < 3 for value in node.inputs):
        return Refusal("it is no product of two batches of activations")
    slots = [slot for slot in (0, 1) if _own_batch_axes(node.inputs[slot], node.inputs[1 - slot])]
    if not slots:
        return Refusal("it broadcasts no matrix")
    if not rw.target.broadcasts_in_attention and is_in_attention(node):
        return WOULD_UNFUSE
    return (_merge_batch_axes(rw, node, slot) for slot in slots)


def _merge_batch_axes(rw: Rewriter, node: Node, slot: int) -> Rewrite:
    x, other = node.inputs[slot], node.inputs[1 - slot]
    was_unsqueezed = chain(other)[0].rank < other.rank
    merge = _into_free_axis(x, slot, _own_batch_axes(x, other), keeps_rank=not was_unsqueezed)
    try:
        (*views, result_view), emit, _ = cross(node, slot, merge)
    except Blocked as cause:
        return Refusal(str(cause))
    assert result_view is not None
    operands = [viewed(rw, value, view) for value, view in zip(node.inputs, views, strict=True)]
    (result,) = emit(rw, operands)
    return restored(rw, result, result_view)


def _distinct_heads(rw: Rewriter, value: Value) -> Value | None:
    """x, if a value [batch, heads, sequence, size] has each head of x several times in a row, and no other copies."""
    if value.rank != 4 or not (repetition := Repetition.of(value)):
        return None
    try:
        runs = repetition.runs()
        heads, copies = runs[_HEAD_AXIS][:-1], runs[_HEAD_AXIS][-1]
        if not copies.repeats or sum(run.repeats for axis in runs for run in axis) > 1:
            return None
        batch, _, length, size = value.shape
        count = heads[0].size if heads else 1
        grouped = Shuffle.reshape(value.shape, (batch, count, copies.size, length, size))
        distinct = repetition.without_copies(grouped)._replace(target=(batch, count, length, size))
    except Blocked:
        return None
    return shuffled(rw, repetition.source, distinct)


@rule("Attention")
def group_heads(node: Node, rw: Rewriter) -> Rewrite:
    """attention(q, repeat(k), repeat(v)) -> attention(q, k, v), when both repeat each head equally often in a row."""
    if not rw.target.broadcasts_in_attention:
        return WOULD_UNFUSE
    if any(node.inputs[4:6]) or any(present.uses for present in node.outputs[1:3]):
        return Refusal("its cache holds the copies")
    keys, values = (_distinct_heads(rw, value) for value in node.inputs[1:3])
    if not keys or not values or keys.shape[_HEAD_AXIS] != values.shape[_HEAD_AXIS]:
        return Refusal("its keys and values do not repeat their heads alike")
    grouped = rw.like(node, node.inputs[0], keys, values, kv_num_heads=None, q_num_heads=None)
    return {old: new for old, new in zip(node.outputs, grouped.outputs, strict=True) if old.uses}
