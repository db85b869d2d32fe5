"""Telling that two parts of a graph are built alike, as the layers of a transformer are.

A fingerprint lists the nodes in the order of the file, with their values numbered as they first appear:

    y = Relu(x @ W1)        MatMul(0, 1) -> 2; Relu(2) -> 3; and the types of 0 ... 3
    z = Relu(y @ W2)        the same, if W2 has the type of W1 and y that of x

So it holds the operators, attributes, wiring, types and scalar constants, and leaves out names and the elements of
weights. Equal fingerprints therefore promise nothing about what the parts compute. They may spare a search, but never
justify a rewrite.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterable

from onnx import AttributeProto

from onnxopt.analysis import walks
from onnxopt.graph import Node, Value
from onnxopt.graph.types import FLOATS

_MANY = 16  # a value with more readers, or a node with more operands and results, would draw in much of the model


def surroundings(nodes: Iterable[Node], distance: int) -> list[Node]:
    """The nodes, and those within some distance of them, in the order of the file."""
    levels = itertools.islice(walks.levels(nodes, _neighbours), distance + 1)
    return sorted(itertools.chain.from_iterable(levels), key=lambda node: (node.place, node.serial))


def _neighbours(node: Node) -> Iterable[Node | None]:
    return () if _is_wide(node) else walks.adjacent(v for v in (*node.inputs, *node.outputs) if not v.const)


def _is_wide(node: Node) -> bool:
    return len(node.inputs) + len(node.outputs) > _MANY


def fingerprint(nodes: Iterable[Node]) -> Hashable:
    """Equal for two lists of nodes that are built alike. A node that is too unusual to describe is like no other."""
    numbers: dict[Value, int] = {}

    def reference(value: Value) -> Hashable:
        if value.const and value.type.data is not None:  # a parameter, which its type spells out
            return value.type
        return numbers.setdefault(value, len(numbers))

    def described(node: Node) -> Hashable:
        if _is_wide(node) or any(isinstance(attribute, AttributeProto) for attribute in node.attrs.values()):
            return node
        operands, results = tuple(map(reference, node.inputs)), tuple(map(reference, node.outputs))
        return node.graph, node.op, tuple(node.attrs.items()), operands, results

    wiring = tuple(map(described, nodes))
    return wiring, tuple(map(_traits, numbers))


def _traits(value: Value) -> Hashable:
    readers = min(len(value.uses), _MANY + 1)
    if not value.const:
        return value.type, readers
    is_scalar = value.const.size == 1 and value.const.dtype in FLOATS
    return value.type, readers, value.const.array().tobytes() if is_scalar else None
