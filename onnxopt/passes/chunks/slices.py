"""Sibling Slices and Gathers that tile an axis are one Split."""

from __future__ import annotations

from typing import NamedTuple

from onnxopt.graph import Node, NotConstant, Value
from onnxopt.ops import axis_of, slice_ranges
from onnxopt.passes.chunks.parts import split
from onnxopt.passes.rules import Refusal, Rewrite, Rewriter, rule
from onnxopt.passes.shuffles.chains import reshaped
from onnxopt.symbolic import Dim, less_equal


class Cut(NamedTuple):
    """Consecutive indices along one axis."""

    axis: int
    start: Dim
    length: Dim
    result: Value


def cut_of(node: Node) -> Cut | None:
    x = node.inputs[0] if node.op in ("Slice", "Gather") else None
    if x is None or x.type.shape is None or x.type.data is not None or node.output.type.shape is None:
        return None
    try:
        if node.op == "Slice":
            (axis, only), *others = slice_ranges(node).items() or [(0, None)]
            return Cut(axis, only.start, only.length, node.output) if only and only.step == 1 and not others else None
        axis, indices = axis_of(node), node.inputs[1].type
    except NotConstant:
        return None
    if not indices.data or len(indices.shape or ()) > 1 or not isinstance(first := indices.data[0], int):
        return None
    if indices.data != tuple(range(first, first + len(indices.data))) or first < 0 < first + len(indices.data):
        return None
    return Cut(axis, first + x.shape[axis] if first < 0 else first, len(indices.data), node.output)


def sibling_cuts(node: Node, axis: int) -> dict[Dim, Cut]:
    """The nonempty cuts of the node's input along an axis, by their start; the node's own wins a tie."""
    x = node.inputs[0]
    readers = [reader for reader, slot in x.uses if not slot and reader.graph is node.graph]
    return {cut.start: cut for cut in map(cut_of, [*readers, node]) if cut and cut.axis == axis and cut.length != 0}


@rule("Slice", "Gather")
def slices_as_split(node: Node, rw: Rewriter) -> Rewrite:
    """x[0:a], x[a:b], ..., x[z:] -> split(x). Gathers of single indices count as slices."""
    first, x = cut_of(node), node.inputs[0]
    if not first or first.start != 0 or x.const or len(x.uses) < 2:
        return Refusal("it is not the first chunk of a value")
    axis, by_start, cuts = first.axis, sibling_cuts(node, first.axis), []
    end: Dim = 0
    while cut := by_start.pop(end, None):
        cuts.append(cut)
        end = end + cut.length
    if end != x.shape[axis] or len(cuts) < 2 or not all(less_equal(0, cut.length) for cut in cuts):
        return Refusal("its siblings do not tile the axis")
    sizes = [cut.length for cut in cuts]
    if len(set(sizes)) > 1 and not all(isinstance(size, int) for size in sizes):
        return Refusal("the sizes of the parts would have to be computed")
    if all(cut.result.rank < x.rank for cut in cuts) and axis + 1 < x.rank:  # one Reshape above, not one below each
        sizes = [x.shape[axis + 1]] * len(cuts)
        x = reshaped(rw, x, *x.shape[:axis], x.shape[axis] * x.shape[axis + 1], *x.shape[axis + 2 :])
    parts = split(rw, x, axis, sizes)
    return {cut.result: reshaped(rw, part, *cut.result.shape) for cut, part in zip(cuts, parts, strict=True)}
