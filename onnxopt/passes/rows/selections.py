"""What a Slice, Gather, GatherElements or GatherND selects, in a form that applies to other tensors too.

A *row* is all that a tensor holds at one position of an index, which need be neither its first axis nor a whole one.
"""

from __future__ import annotations

import abc
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from onnx import TensorProto

from onnxopt.analysis import walks
from onnxopt.graph import Node, NotConstant, Value, parameter
from onnxopt.layout import Shuffle
from onnxopt.layout.spans import Span, locate
from onnxopt.ops import axis_of
from onnxopt.ops.axes.indexing import sliced_axes
from onnxopt.ops.parameters import numbers
from onnxopt.passes.rules import Rewriter
from onnxopt.passes.shape_nodes import computed
from onnxopt.passes.shuffles.chains import reshaped, shuffled, transposed
from onnxopt.symbolic import Dim, Shape, divide_exactly, product


class Rows(NamedTuple):
    """Where a tensor has the rows."""

    stride: Dim
    batch_stride: Dim | None = None
    """Of the batch, if the tensor has one whose items each select rows of their own."""


@dataclass(frozen=True)
class Selection(abc.ABC):
    """The `count` rows that a node takes from the `size` of its first input."""

    node: Node
    rows: Rows
    size: Dim
    count: Dim
    batch: Dim
    """How many items select rows of their own; 1 if all select the same."""

    def span(self, shape: Shape, rows: Rows) -> Span:
        return locate(shape, self.size, rows.stride)

    def narrowed(self, shape: Shape, rows: Rows) -> Shape:
        """The shape of what is selected from a tensor."""
        return self.span(shape, rows).resized(shape, self.count)

    def take(self, rw: Rewriter, x: Value, rows: Rows) -> Value:
        """The same selection from another tensor."""
        return reshaped(rw, self._take(rw, x, rows), *self.narrowed(x.shape, rows))

    def result(self, rw: Rewriter, taken: Value) -> Value:
        """The node's result, given the rows of its first input."""
        return reshaped(rw, taken, *self.node.output.shape)

    @abc.abstractmethod
    def _take(self, rw: Rewriter, x: Value, rows: Rows) -> Value:
        """Select the rows. The result may have any shape with the right elements in the right order."""

    def _as_axis(self, rw: Rewriter, x: Value, rows: Rows) -> tuple[Value, int]:
        """x with the rows along an axis of their own, and that axis."""
        axes, major, minor = self.span(x.shape, rows)
        before = (*x.shape[: axes.start], *_without_units(major))
        return reshaped(rw, x, *before, self.size, *_without_units(minor), *x.shape[axes.stop :]), len(before)


@dataclass(frozen=True)
class Range(Selection):
    """One of the ranges of a Slice."""

    entry: int
    """Its place in the Slice's lists."""

    def _take(self, rw: Rewriter, x: Value, rows: Rows) -> Value:
        x, axis = self._as_axis(rw, x, rows)
        return self._sliced(rw, x, {self.entry: axis})

    def result(self, rw: Rewriter, taken: Value) -> Value:
        others = {entry: axis for entry, axis in enumerate(sliced_axes(self.node)) if entry != self.entry}
        return self._sliced(rw, taken, others) if others else taken

    def _sliced(self, rw: Rewriter, x: Value, axes: dict[int, int]) -> Value:
        """Apply some of the Slice's ranges, each along the given axis."""
        named = sliced_axes(self.node)
        if len(named) == 1 and self.node.input(1).dtype == TensorProto.INT64:
            y = rw.like(self.node, x, axes=list(axes.values())).output
        else:
            lists = {name: parameter(self.node, name) for name in ("starts", "ends", "steps")}
            ranges = {name: [listed[entry] for entry in axes] for name, listed in lists.items() if listed}
            y = rw.op("Slice", x, axes=list(axes.values()), **ranges)
        lengths = {axis: self.node.output.shape[named[entry]] for entry, axis in axes.items()}
        return with_shape(y, tuple(lengths.get(axis, dim) for axis, dim in enumerate(x.shape)))


@dataclass(frozen=True)
class Listed(Selection):
    """The rows that some indices list."""

    indices: Value

    def _take(self, rw: Rewriter, x: Value, rows: Rows) -> Value:
        x, axis = self._as_axis(rw, x, rows)
        return rw.op("Gather", x, reshaped(rw, self.indices, self.count), axis=axis)


@dataclass(frozen=True)
class Addressed(Selection):
    """The rows that a GatherND addresses by several coordinates, each of which may count from its own end."""

    extents: Shape

    def _take(self, rw: Rewriter, x: Value, rows: Rows) -> Value:
        outer = _quotient(product(x.shape), self.size * rows.stride)
        rows_first = Shuffle.transpose((outer, self.size, rows.stride), (1, 0, 2))
        table = shuffled(rw, x, Shuffle(x.shape, rows_first.steps, (*self.extents, outer * rows.stride)))
        found = rw.op("GatherND", table, self.node.inputs[1])
        back = Shuffle.transpose((self.count, outer, rows.stride), (1, 0, 2))
        return shuffled(rw, found, Shuffle(found.shape, back.steps, self.narrowed(x.shape, rows)))


@dataclass(frozen=True)
class Batched(Selection):
    """The rows that some indices list for each item of a batch, as a TopK's do."""

    indices: Value
    is_batch_first: bool

    def _take(self, rw: Rewriter, x: Value, rows: Rows) -> Value:
        """GatherElements from x as [outer, major, between, minor, inner], less the unit axes."""
        assert rows.batch_stride is not None
        batch, listed = (self.batch, rows.batch_stride), (self.size, rows.stride)
        is_batch_first = divide_exactly(rows.batch_stride, self.size * rows.stride) is not None
        (major, major_stride), (minor, inner) = (batch, listed) if is_batch_first else (listed, batch)
        outer = _quotient(product(x.shape), major * major_stride)
        shape = (outer, major, _quotient(major_stride, minor * inner), minor, inner)
        matrix = self._matrix(rw, is_batch_first)
        of_matrix = {1: matrix.shape[0], 3: matrix.shape[1]}
        kept = [axis for axis, dim in enumerate(shape) if dim != 1]
        repeats = computed(rw, [1 if axis in of_matrix else shape[axis] for axis in kept], x)
        indices = rw.op("Expand", reshaped(rw, matrix, *(of_matrix.get(axis, 1) for axis in kept)), repeats)
        table = reshaped(rw, x, *(shape[axis] for axis in kept))
        return rw.op("GatherElements", table, indices, axis=kept.index(3 if is_batch_first else 1))

    def take_for_each(self, rw: Rewriter, x: Value, axis: int, batch_axis: int) -> Value:
        """The selection from a tensor that the whole batch shares, and that has a unit axis for it."""
        others = [at for at in range(x.rank) if at != batch_axis]
        table, at = reshaped(rw, x, *(x.shape[other] for other in others)), others.index(axis)
        found = rw.op("Gather", table, self._matrix(rw, is_batch_first=True), axis=at)
        order = [*others[:at], batch_axis, *others[at:]]
        return transposed(rw, found, *map(order.index, range(x.rank)))

    def _matrix(self, rw: Rewriter, is_batch_first: bool) -> Value:
        own = (self.batch, self.count) if self.is_batch_first else (self.count, self.batch)
        matrix = reshaped(rw, self.indices, *own)
        return matrix if is_batch_first == self.is_batch_first else transposed(rw, matrix, 1, 0)


def with_shape(value: Value, shape: Shape) -> Value:
    """Give a new value its planned shape, for which inference may have invented a symbol."""
    value.type = value.type._replace(shape=shape)
    return value


def _without_units(*dims: Dim) -> Shape:
    return tuple(dim for dim in dims if dim != 1)


def _quotient(dividend: Dim, divisor: Dim) -> Dim:
    if (quotient := divide_exactly(dividend, divisor)) is None:
        raise NotConstant("the rows are not known to divide the tensor")
    return quotient


def selections(node: Node, rw: Rewriter) -> Iterator[Selection]:
    """Each way in which a node selects whole rows."""
    match node.op:
        case "Slice":
            yield from _of_slice(node)
        case "Gather":
            yield _by_indices(node, axis_of(node), node.inputs[1], product(node.inputs[1].shape))
        case "GatherElements":
            yield from (found for found in _of_gather_elements(node) if _checks_its_indices(found, rw))
        case "GatherND":
            yield from (found for found in _of_gather_nd(node) if _checks_its_indices(found, rw))


def _checks_its_indices(selection: Selection, rw: Rewriter) -> bool:
    """Whether the node fails on an index that is out of range. GatherElements and GatherND do not if rows are empty."""
    row = _quotient(product(selection.node.inputs[0].shape), selection.size * selection.batch)
    return rw.is_nonempty(row)


def _stride(x: Value, axis: int) -> Dim:
    return product(x.shape[axis + 1 :])


def _by_indices(node: Node, axis: int, indices: Value, count: Dim, batch_axis: int | None = None) -> Selection:
    x = node.inputs[0]
    if batch_axis is None:
        return Listed(node, Rows(_stride(x, axis)), x.shape[axis], count, 1, indices)
    rows = Rows(_stride(x, axis), _stride(x, batch_axis))
    return Batched(node, rows, x.shape[axis], count, x.shape[batch_axis], indices, batch_axis < axis)


def _of_slice(node: Node) -> Iterator[Selection]:
    x = node.inputs[0]
    for entry, axis in enumerate(sliced_axes(node)):
        yield Range(node, Rows(_stride(x, axis)), x.shape[axis], node.output.shape[axis], 1, entry)


def _of_gather_elements(node: Node) -> Iterator[Selection]:
    """It takes whole rows if its indices are repeated along all other axes, but for a batch."""
    (x, indices), axis = node.inputs, axis_of(node)
    others = [at for at in range(x.rank) if at != axis]
    if any(indices.shape[at] != x.shape[at] for at in others):
        return
    distinct = walks.source(indices, "Expand", "Tile")  # which repeat only unit axes, if the sizes below agree
    shape = (1,) * (x.rank - distinct.rank) + distinct.shape
    varying = [at for at in others if shape[at] != 1]
    if len(varying) < 2 and all(shape[at] == indices.shape[at] for at in (axis, *varying)):
        yield _by_indices(node, axis, distinct, shape[axis], *varying)


def _of_gather_nd(node: Node) -> Iterator[Selection]:
    (x, indices), batch_axes = node.inputs, node.attrs.get("batch_dims", 0)
    (depth,) = numbers(indices.shape[-1:])
    count = product(indices.shape[batch_axes:-1])
    if depth > 1 and not batch_axes:
        extents = x.shape[:depth]
        yield Addressed(node, Rows(_stride(x, depth - 1)), product(extents), count, 1, extents)
    elif depth == 1 and indices.shape[:batch_axes] == x.shape[:batch_axes]:
        varying = [at for at in range(batch_axes) if x.shape[at] != 1]
        if len(varying) < 2:
            yield _by_indices(node, batch_axes, indices, count, *varying)
