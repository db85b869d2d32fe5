"""Moving a selection to the top of its region."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from onnxopt.analysis.attention import multiplies_activations
from onnxopt.graph import Node, NotConstant, Value
from onnxopt.layout.labels import Blocked
from onnxopt.layout.spans import locate
from onnxopt.ops import Family, operator
from onnxopt.ops.parameters import elements
from onnxopt.passes.rows.region import Member, Region, is_contraction, lacks_batch
from onnxopt.passes.rows.selections import Batched, Rows, Selection, selections, with_shape
from onnxopt.passes.rules import Refusal, Rewrite, Rewriter, rule
from onnxopt.passes.shape_nodes import materialize
from onnxopt.passes.shuffles.chains import reshaped


@rule("Slice", "Gather", "GatherElements", "GatherND")
def hoist_selection(node: Node, rw: Rewriter) -> Rewrite | Iterator[Rewrite]:
    """f(x, y)[i] -> f(x[i], y[i]), through all the row-wise operators of which nothing else is read."""
    x = node.inputs[0]
    if not x.producer or x.type.data is not None or node.output.type.data is not None:
        return Refusal("it selects from no computed tensor")
    if any(reader is not node and reader.op != "Shape" for reader, _ in x.uses):
        return Refusal("the other rows are read too")
    return _alternatives(node, rw)


def _alternatives(node: Node, rw: Rewriter) -> Iterator[Rewrite]:
    for selection in selections(node, rw):
        if selection.count == 0 or selection.size == 1 or rw.sizes.dim(selection.count) > rw.sizes.dim(selection.size):
            yield Refusal("it takes no rows, or more than there are")
            continue
        tried: set[frozenset[Node]] = set()
        for members in _steps(selection, rw):
            nodes = frozenset(member.node for member in members)
            if nodes and nodes not in tried:
                tried.add(nodes)
                yield _rebuilt(rw, selection, members)
        if not tried:
            yield Refusal("no row-wise operator comes before it")


def _steps(selection: Selection, rw: Rewriter) -> Iterator[Sequence[Member]]:
    """The parts of the region to try, in order. Each must pay by itself, and the rest is tried again afterwards.

    1. As many nodes as need only one selection.
    2. All nodes up to an attention, and then those with the attention.
    3. The nodes after the last product, with which the selection may fuse. Only this can pay if it drops no rows.
    """
    if rw.sizes.dim(selection.count) < rw.sizes.dim(selection.size):
        region = Region(selection, stops_at=multiplies_activations)
        yield region.members[: region.with_one_source]
        yield region.members
        yield Region(selection, stops_at=lambda _: False).members
    yield Region(selection, stops_at=is_contraction).members


def _rebuilt(rw: Rewriter, selection: Selection, members: Sequence[Member]) -> Rewrite:
    narrowed, root = _Narrowed(rw, selection), selection.node
    try:
        for member in reversed(members):
            narrowed.rebuild(member)
    except (Blocked, NotConstant) as cause:
        return Refusal(str(cause))
    rw.root = root
    result = selection.result(rw, narrowed.rows_of(root.inputs[0], selection.rows))
    return {**narrowed.shapes, root.output: result}


class _Narrowed:
    """The selected rows of the values in a region and at its top."""

    def __init__(self, rw: Rewriter, selection: Selection) -> None:
        self._rw, self._selection = rw, selection
        self._rows: dict[tuple[Value, Rows], Value] = {}
        self._sources: dict[Value, list[Value]] = {}
        """For a value in the region, those at the top that it is computed from."""
        self.shapes: dict[Value, Value] = {}
        """What replaces each Shape of a value in the region, which would keep all of its rows alive."""

    def rows_of(self, value: Value, rows: Rows) -> Value:
        if (value, rows) not in self._rows:
            self._rows[value, rows] = self._selection.take(self._rw, value, rows)
        return self._rows[value, rows]

    def rebuild(self, member: Member) -> None:
        rw, node = self._rw, member.node
        rw.root = node
        inputs = list(node.inputs)
        for slot, rows in member.operands.items():
            is_shared = lacks_batch(self._selection, rows)
            inputs[slot] = self._for_each(member, inputs[slot]) if is_shared else self.rows_of(inputs[slot], rows)
        planned = {value: self._selection.narrowed(value.shape, rows) for value, rows in member.results.items()}
        if node.op == "Transpose":
            results = [reshaped(rw, rw.like(node, *inputs).output, *planned[node.output])]
        elif operator(node).family is Family.SHUFFLE:
            results = [reshaped(rw, inputs[0], *planned[node.output])]
        else:
            results = list(rw.like(node, *inputs).outputs)
        sources = [source for value in node.inputs if value for source in self._sources.get(value, [value])]
        for old, new in zip(node.outputs, results, strict=True):
            if old in planned:
                self._rows[old, member.results[old]] = with_shape(new, planned[old])
                self._sources[old] = list(dict.fromkeys(sources))
                self._replace_shapes(old)

    def _for_each(self, member: Member, value: Value) -> Value:
        """The rows of an elementwise operator's input that is broadcast along the batch."""
        selection, result = self._selection, member.node.output
        rows = member.results[result]
        assert isinstance(selection, Batched)
        assert rows.batch_stride is not None
        (axis,) = selection.span(result.shape, rows).axes
        (batch_axis,) = locate(result.shape, selection.batch, rows.batch_stride).axes
        aligned = reshaped(self._rw, value, *(1,) * (result.rank - value.rank), *value.shape)
        return selection.take_for_each(self._rw, aligned, axis, batch_axis)

    def _replace_shapes(self, value: Value) -> None:
        for reader in value.consumers:
            if reader.op != "Shape":
                continue
            dims = [dim for dim in elements(reader.output) if dim is not None]
            is_known = reader.output.shape == (len(dims),)
            if not is_known or not (shape := materialize(self._rw, dims, self._sources[value])):
                raise NotConstant("the shape of all the rows is read, and cannot be computed without them")
            self.shapes[reader.output] = shape
