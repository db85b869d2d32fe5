"""The nodes above a selection that need compute only its rows.

A node is *row-wise* if the labels of the rows' axes are mapped ones (`layout/labels.py`). It joins the region once
the region wants the same rows from it in every use. So nothing is computed twice, and a shared value ends the region:

    h = LayerNorm(x)                 stays whole, because the keys and values read all of it
    a = Attention(q(h), k(h), v(h))  q, the scores and their mix join, since the queries are mapped through all three
    y = x + a                        joins once both of its readers have; the rows are taken from x
    z = y + MLP(y)                   joins
    Gather(z, 0, axis=1)             the root
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from onnxopt.analysis.cost.work import Kind, kind
from onnxopt.graph import Node, NotConstant, UnknownRank, Value
from onnxopt.layout.labels import Blocked, Operand, Role, Signature
from onnxopt.layout.spans import Span, locate
from onnxopt.ops import Family, operator, permutation
from onnxopt.ops.axes.indexing import sliced_axes
from onnxopt.ops.table import QUANTIZERS
from onnxopt.passes.rows.selections import Rows, Selection
from onnxopt.symbolic import Dim

_MOST_NODES = 256
_SIZED_BY_PARAMETERS = ("Expand", "Resize")


class Member(NamedTuple):
    node: Node
    operands: dict[int, Rows]
    """By slot, for the inputs that vary from row to row."""
    results: dict[Value, Rows]


class Region:
    def __init__(self, selection: Selection, stops_at: Callable[[Node], bool]) -> None:
        self._selection = selection
        self._wanted = {(selection.node, 0): selection.rows}
        """By use."""
        self.members: list[Member] = []
        """From the root up; each comes after all that read it."""
        self.with_one_source = 0
        """The most of the first members that need the rows of only one value."""
        self._grow(stops_at)

    def _grow(self, stops_at: Callable[[Node], bool]) -> None:
        sources = {self._selection.node.inputs[0]}
        candidates = deque(sources)
        while candidates and len(self.members) < _MOST_NODES:
            value = candidates.popleft()
            node = value.producer
            if value not in sources or not node or stops_at(node) or not (member := self._member(node)):
                continue
            self.members.append(member)
            self._wanted |= {(node, slot): rows for slot, rows in member.operands.items()}
            operands = [node.inputs[slot] for slot in member.operands if not node.inputs[slot].const]
            candidates += operands
            sources.difference_update(node.outputs)
            sources.update(operands)
            if len(sources) == 1:
                self.with_one_source = len(self.members)

    def _member(self, node: Node) -> Member | None:
        if node.graph is not self._selection.node.graph or not (results := self._wanted_of(node)):
            return None
        try:
            first, *others = (_carried(self._selection, node, value, rows) for value, rows in results.items())
        except (Blocked, NotConstant, UnknownRank):
            return None
        return Member(node, first, results) if all(other == first for other in others) else None

    def _wanted_of(self, node: Node) -> dict[Value, Rows] | None:
        """The rows of each result, if no more than those is read of any."""
        results = {}
        for value in node.outputs:
            wanted = {self._wanted.get(use) for use in value.uses if use[0].op != "Shape"}
            if not value.uses:
                continue
            if len(wanted) != 1 or not (rows := wanted.pop()) or lacks_batch(self._selection, rows):
                return None
            results[value] = rows
        return results


def is_contraction(node: Node) -> bool:
    return kind(node) in (Kind.PRODUCT, Kind.CONV)


def lacks_batch(selection: Selection, rows: Rows) -> bool:
    """Whether each batch item selects its own rows, from a tensor that has no batch axis."""
    return selection.batch != 1 and rows.batch_stride is None


def _carried(selection: Selection, node: Node, result: Value, rows: Rows) -> dict[int, Rows]:
    """The rows of each input that give these rows of a result. Raises Blocked if the node is not row-wise."""
    span = selection.span(result.shape, rows)
    batch = None if rows.batch_stride is None else locate(result.shape, selection.batch, rows.batch_stride)
    if operator(node).family is Family.SHUFFLE and node.op != "Transpose":
        selection.span(node.inputs[0].shape, rows)
        return {0: rows}
    signature = _signature(node)
    labelled = signature.operands[len(node.inputs) + node.outputs.index(result)]
    assert labelled is not None
    batch_strides = _strides(node, signature, labelled, batch) if batch else {}
    operands = {
        slot: Rows(stride, batch_strides.get(slot))
        for slot, stride in _strides(node, signature, labelled, span).items()
    }
    if not operands:
        raise Blocked("no input has the rows")
    for slot, own in operands.items():
        value = node.inputs[slot]
        if value.made_by(*QUANTIZERS):
            raise Blocked("the selection would stand inside a quantized group")
        if value.const and is_contraction(node) and not _is_constant(selection):
            raise Blocked("the weights would be selected at run time")
        is_broadcast = operator(node).family is Family.BROADCAST and span.is_whole_axis
        if lacks_batch(selection, own) and not (is_broadcast and batch and batch.is_whole_axis):
            raise Blocked("an input cannot be given the batch")
    return operands


def _is_constant(selection: Selection) -> bool:
    return all(value.const for value in selection.node.inputs[1:] if value)


def _signature(node: Node) -> Signature:
    """The labels of a node whose parameters suit any number of rows."""
    x = node.inputs[0]
    if node.op == "Transpose":
        return Signature((Operand(x.shape, tuple(range(x.rank))), Operand(node.output.shape, permutation(node))))
    describe = operator(node).axes
    if describe is None or node.op in _SIZED_BY_PARAMETERS or node.op in QUANTIZERS:
        raise Blocked(f"{node.op} is not row-wise")
    signature = describe(node).signature
    if node.op == "Slice":  # it may take an axis whole only at its present size
        return Signature(signature.operands, dict.fromkeys(sliced_axes(node), Role.INDEXED))
    return signature


def _strides(node: Node, signature: Signature, result: Operand, span: Span) -> dict[int, Dim]:
    """The stride of one of the result's indices in each input that is not broadcast along it."""
    sizes = {result.labels[axis]: result.shape[axis] for axis in span.axes if result.shape[axis] != 1}
    if any(signature.role(label) is not Role.MAPPED for label in sizes):
        raise Blocked(f"{node.op} works along the rows")
    strides = {}
    for slot, operand in enumerate(signature.operands[: len(node.inputs)]):
        if operand is None or all(operand.size(label) == 1 for label in sizes):
            continue
        if any(operand.size(label) != size for label, size in sizes.items()):
            raise Blocked("an input is broadcast along some of the rows, or only a run can tell")
        axes = [operand.labels.index(label) for label in sizes]
        spanned = range(axes[0], axes[-1] + 1)
        if axes != [axis for axis in spanned if operand.shape[axis] != 1]:
            raise Blocked("an input has the rows in another order")
        strides[slot] = span._replace(axes=spanned).stride(operand.shape)
    return strides
