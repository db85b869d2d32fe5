"""A matrix that a batched product broadcasts is read once for each use, unless those uses become rows."""

from __future__ import annotations

from collections.abc import Iterator

from onnxopt.analysis.attention import is_in_attention
from onnxopt.graph import Node, Value
from onnxopt.layout import Shuffle
from onnxopt.layout.labels import Blocked
from onnxopt.ops.crossing import chain, cross
from onnxopt.passes.broadcasts.repetition import WOULD_UNFUSE
from onnxopt.passes.rules import Refusal, Rewrite, Rewriter, rule
from onnxopt.passes.shuffles.chains import restored, viewed
from onnxopt.symbolic import product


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
    """x[.., g, m, k] @ y[.., 1, k, n] -> reshape(x[.., g m, k] @ y[.., k, n]), and likewise into columns."""
    if any(value.const or value.rank < 3 for value in node.inputs):
        return Refusal("it is no product of two batches of activations")
    slots = [slot for slot in (0, 1) if _own_batch_axes(node.inputs[slot], node.inputs[1 - slot])]
    if not slots:
        return Refusal("it broadcasts no matrix")
    if not rw.target.broadcasts_in_attention and is_in_attention(node):
        return WOULD_UNFUSE
    return (_merged(rw, node, slot) for slot in slots)


def _merged(rw: Rewriter, node: Node, slot: int) -> Rewrite:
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
