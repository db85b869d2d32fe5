"""Shape arithmetic: folded where it is the same in every run, and else computed with the fewest nodes."""

from __future__ import annotations

from collections.abc import Hashable

import numpy as np
from onnx import TensorProto, helper

from onnxopt.graph import Node, Value
from onnxopt.ops import elements, integers, operator
from onnxopt.ops.parameters import normalized
from onnxopt.ops.table import SYMBOLIC_OPS
from onnxopt.passes.rules import Refusal, Rewrite, Rewriter, rule
from onnxopt.passes.shape_nodes import materialize, plain_reshape, shape_surcharge
from onnxopt.symbolic import Dim, Expr, symbols

END = (1 << 63) - 1
_MAX_CONE = 256  # nodes; any minimal form is smaller
_TAKE_SIZES = (
    "ConstantOfShape",
    "Expand",
    "Gather",
    "Pad",
    "Range",
    "Reshape",
    "Resize",
    "Slice",
    "Split",
    "Tile",
    "TopK",
)
_NO_ARITHMETIC = Refusal("no operand is shape arithmetic that could be simpler")


@rule("Shape", "Size", "If", *SYMBOLIC_OPS)
def fold_known(node: Node, rw: Rewriter) -> Rewrite:
    """A small integer result whose elements inference knows -> a constant."""
    known = {}
    for value in node.outputs:
        data = value.type.data
        if data is not None and value.uses and not value.const and all(isinstance(item, int) for item in data):
            array = np.array(data, helper.tensor_dtype_to_np_dtype(value.dtype))
            known[value] = rw.constant(array.reshape([dim for dim in value.shape if isinstance(dim, int)]))
    return known or _NO_ARITHMETIC


@rule("Reshape")
def constant_reshape(node: Node, rw: Rewriter) -> Rewrite:
    """reshape(x, computed) -> reshape(x, constant), where 0 and -1 can stand for the dynamic sizes."""
    x, target = node.inputs
    if target.const:
        return Refusal("the target is constant already")
    return plain_reshape(rw, x, node.output.shape) or Refusal("more than one size is only known at run time")


@rule("Expand")
def constant_expand(node: Node, rw: Rewriter) -> Rewrite:
    """expand(x, s) -> x if the shape stays, and expand(x, constant) if only fixed sizes are new."""
    (x, target), shape = node.inputs, node.output.shape
    if x.shape == shape:
        return x
    padded: list[Dim] = [*[1] * (len(shape) - x.rank), *x.shape]
    sizes = [1 if old == new else new for old, new in zip(padded, shape, strict=True)]
    if target.const or not all(isinstance(size, int) for size in sizes):
        return Refusal("the target is constant already, or has to be computed")
    return rw.op("Expand", x, rw.ints(size for size in sizes if isinstance(size, int)))


@rule("Slice")
def constant_end(node: Node, rw: Rewriter) -> Rewrite:
    """x[a : len(x)] -> x[a:]."""
    if not (ends := node.input(2)) or ends.const or ends.dtype != TensorProto.INT64:
        return Refusal("the ends are constant already")
    shape, given = node.inputs[0].shape, elements(ends)
    axes = normalized(integers(node.inputs[3]) if node.input(3) else range(len(given)), len(shape))
    steps = integers(node.inputs[4]) if node.input(4) else [1] * len(given)
    fixed = [END if end == shape[a] and step > 0 else end for end, a, step in zip(given, axes, steps, strict=False)]
    if not all(isinstance(end, int) for end in fixed):
        return Refusal("an end is only known at run time")
    return rw.like(node, *node.inputs[:2], rw.ints(end for end in fixed if isinstance(end, int))).output


def _is_arithmetic(value: Value) -> bool:
    data = value.type.data
    return data is not None and value.producer is not None and not value.const and None not in data


def _cone(value: Value) -> tuple[int, list[Value]]:
    """The cost of the nodes that compute a value from shapes, and the tensors whose shapes those are."""
    seen: dict[Node, None] = {}
    sources: dict[Value, None] = {}
    pending = [value]
    while pending and len(seen) < _MAX_CONE:
        node = pending.pop().producer
        if node is not None and node not in seen and node.op != "Constant":
            seen[node] = None
            if node.op in ("Shape", "Size"):
                sources[node.inputs[0]] = None
            elif operator(node).symbolic:
                pending += node.inputs
    return len(seen) + sum(map(shape_surcharge, sources)), list(sources)


def _is_broadcast(dim: Dim) -> bool:
    return isinstance(dim, Expr) and any(atom.kind == "broadcast" for monomial in dim.terms for atom in monomial)


def _origins(source: Value, dims: list[Dim]) -> list[Value]:
    """For each size of `source` that comes from a broadcast and that `dims` may need, the earliest tensor that has it.

    No input has such a size. Reading it from the earliest tensor lets all readers share one Shape node.
    """
    needed = frozenset().union(*map(symbols, dims))
    origins = []
    for dim in source.type.shape or ():
        if _is_broadcast(dim) and symbols(dim) <= needed:
            origin = source
            while origin.producer:
                earlier = next((value for value in origin.producer.inputs if dim in (value.type.shape or ())), None)
                if earlier is None:
                    break
                origin = earlier
            origins.append(origin)
    return origins


def _read_at_origins(value: Value, dims: list[Dim], rw: Rewriter) -> Value | None:
    """Compute the same sizes from the tensors where their broadcasts arise, if that costs no more."""

    def count_indirect(sources: list[Value]) -> int:
        return sum(any(origin is not source for origin in _origins(source, dims)) for source in sources)

    cost, sources = _cone(value)
    if not (count := count_indirect(sources)):
        return None
    origins = [origin for source in sources for origin in _origins(source, dims) or [source]]
    if new := _computed_like(value, dims, origins, rw):
        new_cost, new_sources = _cone(new)
        if new_cost <= cost and count_indirect(new_sources) < count:
            return new
    return None


def _computed_like(value: Value, dims: list[Dim], sources: list[Value], rw: Rewriter) -> Value | None:
    new = materialize(rw, dims, sources, scalar=value.rank == 0)
    return rw.op("Cast", new, to=value.dtype) if new and new.dtype != value.dtype else new


class _AlreadyMinimal(set[Hashable]):
    """Caches the sizes for which this sweep has found no cheaper form."""


def _minimized(value: Value, rw: Rewriter) -> Value:
    if not _is_arithmetic(value) or value.dtype not in (TensorProto.INT64, TensorProto.INT32) or value.rank > 1:
        return value
    cost, sources = _cone(value)
    minimal, case = rw.memo(_AlreadyMinimal), (rw.sweep, value.type, cost, *(source.type for source in sources))
    mark = rw.graph.journal.mark()
    dims = [dim for dim in value.type.data or () if dim is not None]
    if case not in minimal:
        if (new := _computed_like(value, dims, sources, rw)) and _cone(new)[0] < cost:
            return new
        rw.graph.journal.undo(mark)
        minimal.add(case)
    if any(map(_is_broadcast, dims)) and (new := _read_at_origins(value, dims, rw)):
        return new
    rw.graph.journal.undo(mark)
    return value


@rule(*_TAKE_SIZES, "Add", "Cast", "Concat", "Equal", "Greater", "Less", "Sub")
def least_arithmetic(node: Node, rw: Rewriter) -> Rewrite:
    """f(x, computed from shapes) -> f(x, the same sizes by strictly fewer nodes), where f is not itself arithmetic."""
    if not any(map(_is_arithmetic, node.inputs)):
        return _NO_ARITHMETIC
    if all(map(_is_arithmetic, node.outputs)) and not any(value in node.graph.outputs for value in node.outputs):
        return _NO_ARITHMETIC
    inputs = [_minimized(value, rw) for value in node.inputs]
    if inputs == node.inputs:
        return _NO_ARITHMETIC
    return dict(zip(node.outputs, rw.like(node, *inputs).outputs, strict=True))
