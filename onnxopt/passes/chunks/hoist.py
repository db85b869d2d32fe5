"""Moves Splits and Slices above elementwise operators, or below them."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from onnx import TensorProto

from onnxopt.graph import Node, NotConstant, Value
from onnxopt.ops import Family, axis_of, maps_elements, operator
from onnxopt.ops.parameters import numbers
from onnxopt.passes.chunks.parts import sizes_along, split
from onnxopt.passes.chunks.slices import cut_of, sibling_cuts
from onnxopt.passes.rules import Refusal, Rewrite, Rewriter, rule

_MOST_NODES = 64


def is_elementwise(node: Node | None) -> bool:
    return node is not None and operator(node).family in (Family.UNARY, Family.BROADCAST)


class _Plan:
    """The elementwise nodes above a value that can work on chunks, and the operands that must be cut for them.

    The axis is counted from the end, as broadcasting aligns it.
    """

    def __init__(self, root: Value, chunkers: Sequence[Node], axis: int) -> None:
        self.axis, self.size = axis - root.rank, root.shape[axis]
        self.nodes: list[Node] = []
        """From the root up; each comes after all that read it."""
        self.operands = {root: None}
        readers = set(chunkers)
        while len(self.nodes) < _MOST_NODES:
            ready = (value.producer for value in self.operands if self._can_absorb(value, readers, chunkers[0]))
            if not (node := next(ready, None)):
                break
            self.nodes.append(node)
            readers.add(node)
            del self.operands[node.output]
            self.operands.update((value, None) for value in node.inputs if self.is_cut(value))

    def is_cut(self, value: Value) -> bool:
        return bool(value) and value.rank >= -self.axis and value.shape[self.axis] != 1

    def _can_absorb(self, value: Value, readers: set[Node], chunker: Node) -> bool:
        """A value with other readers is computed whole anyway, so it is cut, and its producer is left alone."""
        node = value.producer
        if not node or not is_elementwise(node) or node.graph is not chunker.graph:
            return False
        if not all(reader in readers or reader.op == "Shape" for reader, _ in value.uses):
            return False
        known = all(not v or v.type.shape is not None for v in node.inputs)
        return known and all(v.shape[self.axis] == self.size for v in node.inputs if self.is_cut(v))

    def write(
        self, rw: Rewriter, cut: Callable[[Value, int], Sequence[Value]], results: Sequence[Value | None]
    ) -> Rewrite:
        if not self.nodes:
            return Refusal("no elementwise operator comes before it alone")
        parts = {value: cut(value, value.rank + self.axis) for value in self.operands}
        replacements = {}
        for index, result in enumerate(results):
            if result and result.uses:
                own = {value: chunks[index] for value, chunks in parts.items()}
                for node in reversed(self.nodes):
                    own[node.output] = rw.like(node, *(own.get(value, value) for value in node.inputs)).output
                replacements[result] = own[self.nodes[0].output]
        return replacements or Refusal("no part is read")


@rule("Split")
def hoist(node: Node, rw: Rewriter) -> Rewrite:
    """split(g(x, y)) -> g(x_i, y_i), all the way up a chain of elementwise operators."""
    axis = axis_of(node)
    if not is_elementwise(node.inputs[0].producer) or node.inputs[0].shape[axis] == 1:
        return Refusal("no elementwise operator comes before it")
    sizes = sizes_along(node.outputs, axis)

    def cut(value: Value, at: int) -> Sequence[Value]:
        is_static = all(isinstance(size, int) for size in sizes)
        return split(rw, value, at, sizes) if is_static else rw.like(node, value, axis=at).outputs

    return _Plan(node.inputs[0], [node], axis).write(rw, cut, node.outputs)


@rule("Slice")
def hoist_slices(node: Node, rw: Rewriter) -> Rewrite:
    """slice(g(x, y)) -> g(slice(x), slice(y)), for Slices that are no Split: of a dynamic axis, or with gaps."""
    own, x = cut_of(node), node.inputs[0]
    if not own or not is_elementwise(x.producer) or len(x.uses) > _MOST_NODES or x.shape[own.axis] == 1:
        return Refusal("no elementwise operator comes before it")
    cuts = [cut for cut in sibling_cuts(node, own.axis).values() if cut.result.made_by("Slice")]
    slices = [cut.result.producer for cut in cuts if cut.result.producer]
    if len(cuts) < 2:
        return Refusal("it has no siblings")

    def cut(value: Value, at: int) -> Sequence[Value]:
        try:
            spans = [numbers((cut.start, cut.start + cut.length)) for cut in cuts]
            return [rw.op("Slice", value, starts=[start], ends=[end], axes=[at]) for start, end in spans]
        except NotConstant:
            starts = (each.input(1) for each in slices)
            if rw.opset < 10 or any(start.shape != (1,) or start.dtype != TensorProto.INT64 for start in starts):
                raise
            return [rw.like(n, value, axes=[at]).output for n in slices]

    return _Plan(x, slices, own.axis).write(rw, cut, [cut.result for cut in cuts])


@rule("Split")
def common_operator(node: Node, rw: Rewriter) -> Rewrite:
    """g(x_i, c) on every part of split(x) -> split(g(x, c)), when c is the same for all and along the axis."""
    readers = [part.sole_consumer for part in node.outputs]
    first, axis = readers[0], axis_of(node) - node.output.rank
    if not first or first.graph is not node.graph or not maps_elements(first, node.output):
        return Refusal("the parts go different ways")
    if first.output.rank != node.output.rank:
        return Refusal("the operator adds axes")

    def form(reader: Node | None, part: Value) -> object:
        return reader and (reader.op, reader.attrs, reader.graph, [None if v is part else v for v in reader.inputs])

    if any(form(reader, part) != form(first, node.output) for reader, part in zip(readers, node.outputs, strict=True)):
        return Refusal("the parts go different ways")
    others = [value for value in first.inputs if value and value is not node.output]
    if any(value.rank >= -axis and value.shape[axis] != 1 for value in others) or not all(v.const for v in others):
        return Refusal("another operand varies along the axis, or at run time")
    whole = rw.like(first, *(node.inputs[0] if value is node.output else value for value in first.inputs)).output
    return {r.output: part for r, part in zip(readers, rw.like(node, whole).outputs, strict=True) if r}
