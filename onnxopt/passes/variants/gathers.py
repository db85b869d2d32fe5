"""Turns a chain of data movements, such as a roll and a window partition, into one Gather."""

from __future__ import annotations

import numpy as np

from onnxopt.graph import Array, Node, Value
from onnxopt.ops import Family, operator
from onnxopt.ops.parameters import numbers
from onnxopt.passes.rules import Refusal, Rewrite, Rewriter, rule
from onnxopt.passes.shuffles.chains import reshaped

_MOST_NODES = 24
_LEAST_ROW = 8  # shorter rows are copied faster by the operators that they came from
_MOST_ELEMENTS = 1 << 24


def _moves(node: Node | None) -> bool:
    return node is not None and (node.op in ("Split", "Slice", "Concat") or operator(node).family is Family.SHUFFLE)


def _data(node: Node) -> list[Value]:
    return node.inputs if node.op == "Concat" else node.inputs[:1]


def _cone(result: Value) -> tuple[Value, list[Node]] | None:
    """The single source from which data movements make `result`, and those nodes in order. None has other readers."""
    nodes: list[Node] = []
    frontier, found = [result], None
    while len(nodes) < _MOST_NODES:
        producers = (value.producer for value in frontier if value.producer and _moves(value.producer))
        ready = (n for n in producers if all(v is result or set(v.consumers) <= set(nodes) for v in n.outputs))
        if not (node := next(ready, None)):
            break
        nodes.insert(0, node)
        frontier = list(dict.fromkeys([value for value in frontier if value.producer is not node] + _data(node)))
        if len(frontier) == 1:
            found = frontier[0], list(nodes)
    return found


@rule("Concat")
def moves_as_gather(node: Node, rw: Rewriter) -> Rewrite:
    """Slices, Concats and shuffles of one value -> a Gather of its rows, when they keep the rows whole."""
    result = node.output
    for _ in range(_MOST_NODES):
        reader = result.consumers[0] if 0 < len(result.uses) < _MOST_NODES else None
        if reader is None or not all(map(_moves, result.consumers)) or not reader.output.uses:
            break
        result = reader.output
    if not (cone := _cone(result) or _cone(result := node.output)) or node not in cone[1]:
        return Refusal("it joins more than one value")
    source, nodes = cone
    shape, target = numbers(source.shape), numbers(result.shape)
    if not shape or shape[-1] < _LEAST_ROW or not 0 < rw.sizes.elements(source) <= _MOST_ELEMENTS:
        return Refusal("the rows are short")
    origins: dict[Value, Array] = {source: np.arange(np.prod(shape), dtype=np.int32).reshape(shape)}
    for step in nodes:
        kernel = operator(step).fold
        assert kernel is not None
        moved = kernel(step, [origins[value] for value in _data(step)])
        for value, part in zip(step.outputs, moved if isinstance(moved, list) else [moved], strict=True):
            origins[value] = part.reshape(numbers(value.shape))
    flat, width = origins[result].reshape(-1), shape[-1]
    if flat.size % width or (flat[::width] % width).any() or (np.diff(flat.reshape(-1, width)) != 1).any():
        return Refusal("the rows do not stay whole")
    rows = flat[::width] // width
    if np.array_equal(flat, origins[source].reshape(-1)):
        return {result: reshaped(rw, source, *target)}
    table = reshaped(rw, source, np.prod(shape).item() // width, width)
    indices = rw.constant(rows.reshape(target[:-1]) if target[-1] == width else rows)
    return {result: reshaped(rw, rw.op("Gather", table, indices), *target)}
