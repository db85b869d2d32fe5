"""Finds the paths between two kinds of value, and classifies single nodes, for the rules that keep nodes in fp32."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from onnxopt.analysis import walks
from onnxopt.graph import Node, NotConstant, UnknownRank, Value, parameter
from onnxopt.graph.types import FLOATS, bits
from onnxopt.ops import operator, reduced_axes
from onnxopt.precision.half.recast import FLOAT, Edge
from onnxopt.symbolic import Dim, product

CONTRACTIONS = frozenset({"Attention", "Conv", "ConvTranspose", "Einsum", "Gemm", "GRU", "LSTM", "MatMul", "RNN"})
SUMS = ("ReduceMean", "ReduceSum")
BOUNDING = ("Add", "Clip", "Max", "Min", "Sub", "Sum", "Where")
POOLING = ("AveragePool", "GlobalAveragePool", "GlobalMaxPool", "MaxPool")
SCATTERS = ("ScatterElements", "ScatterND")
RUNNING = ("CumProd", "CumSum")
_SELECTING = ("Compress", "GatherElements", "GatherND", "TopK", *SCATTERS)
_KEEP_A_FILL = ("Cast", "CastLike", "Expand", "Identity", "Reshape", "Squeeze", "Tile", "Unsqueeze")


class Paths(NamedTuple):
    values: set[Value]
    ends: list[Node]

    def nodes(self) -> list[Node]:
        return [*(value.producer for value in self.values if value.producer), *self.ends]


def between(
    is_source: Callable[[Value], object], carried: Callable[[Node], list[Value]], sinks: Iterable[Edge]
) -> Paths:
    """The values on any path from a source to a sink. `carried` gives the operands that a node passes on."""
    sinks = [(node, slot) for node, slot in sinks if node.input(slot).dtype == FLOAT]
    predecessors = functools.partial(_predecessors, carried=carried)
    upstream = list(walks.reachable((node.inputs[slot] for node, slot in sinks), predecessors))
    successors: defaultdict[Value, list[Value]] = defaultdict(list)
    for value in upstream:
        for operand in predecessors(value):
            successors[operand].append(value)
    sources = [value for value in upstream if is_source(value)]
    reached = set(walks.reachable(sources, lambda value: successors[value]))
    return Paths(reached, [node for node, slot in sinks if node.inputs[slot] in reached])


def _predecessors(value: Value, carried: Callable[[Node], list[Value]]) -> list[Value]:
    if not (node := value.producer):
        return []
    if node.op == "If":
        return [branch.outputs[node.outputs.index(value)] for branch in node.subgraphs]
    return [operand for operand in carried(node) if operand.dtype == FLOAT]


def moves(node: Node) -> bool:
    """Whether the elements of its results are those of its operands, or zeros."""
    return operator(node).only_moves or node.op in ("Cast", "Pad", "Trilu")


def rearranges(node: Node) -> bool:
    return moves(node) or node.op in _SELECTING


def fill_value(value: Value) -> float | None:
    """The one number that fills a value, if it is a constant, an input's default, or moved from one."""
    while not value.const and (node := value.made_by(*_KEEP_A_FILL)):
        value = node.inputs[0]
    fill = value.made_by("ConstantOfShape")
    tensor = fill.attrs.get("value") if fill else value.const or value.default
    if not tensor or not tensor.size or tensor.dtype == TensorProto.STRING:
        return None
    array = tensor.array()
    return float(array.flat[0]) if (array == array.flat[0]).all() else None


def exponent(node: Node) -> float | None:
    """The power to which a node raises its first operand, where it does nothing else."""
    if node.op == "Pow":
        return fill_value(node.inputs[1])
    if node.op == "Mul" and node.inputs[0] is node.inputs[1]:
        return 2
    return {"Reciprocal": -1, "Sqrt": 0.5}.get(node.op)


def inverts(node: Node) -> bool:
    return (exponent(node) or 0) < 0 or (node.op == "Div" and bool(node.inputs[0].const))


def keeps_magnitude(node: Node) -> list[Value]:
    weight = next((value.const for value in node.inputs if value.const), None)
    is_rescaling = node.op == "Mul" and weight is not None
    is_filter_bank = node.op in ("Conv", "Gemm", "MatMul") and weight is not None and not np.any(weight.array() < 0)
    if is_rescaling or is_filter_bank or node.op in (*BOUNDING, *POOLING, *SUMS, "Sqrt") or rearranges(node):
        return node.inputs
    return node.inputs[:1] if node.op == "Div" and node.inputs[1].const else []


def casts_large_integers(node: Node) -> bool:
    source = node.input(0).dtype
    return node.op in ("Cast", "CastLike") and source not in FLOATS and bits(source) > 8


def term_count(node: Node) -> Dim | None:
    """How many terms a reduction, a running sum or a scatter may add up. None if that is unknown."""
    try:
        if node.op in SCATTERS:
            return product(node.inputs[1].shape)
        shape = node.inputs[0].shape
        if node.op in RUNNING:
            return shape[int(parameter(node, "axis"))]
        if node.op in ("GlobalLpPool", "InstanceNormalization"):
            return product(shape[2:])
        return product(shape[axis] for axis in reduced_axes(node))
    except (NotConstant, UnknownRank):
        return None


def is_normalization(node: Node) -> bool:
    """Whether it divides by statistics of its own operand, which a BatchNormalization does not."""
    return "Normalization" in node.op and node.op != "BatchNormalization"


def computed_from_shapes(order: Sequence[Node]) -> set[Value]:
    """The values that depend only on shapes and constants."""
    from_shapes: set[Value] = set()
    for node in order:
        if node.op in ("Shape", "Size") or all(
            value.const or value in from_shapes for value in node.operands() if value
        ):
            from_shapes.update(node.outputs)
    return from_shapes
