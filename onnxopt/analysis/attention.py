"""Finds attention: softmax(q @ k, scaled and masked) @ v.

`scores_of` and `mixing_of` match it exactly, for the rules that rebuild it. The other functions only say whether a
node is part of one or near one. Those are for costs and for protections, which must not miss an unusual form.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

from onnxopt.analysis import walks
from onnxopt.analysis.patterns import Scaling, scalar
from onnxopt.graph import Model, Node, Value
from onnxopt.ops import axis_of
from onnxopt.ops.normalization import NORMALIZATIONS

_PRODUCTS = ("MatMul", "Einsum")
_ENDS_SEARCH = (*_PRODUCTS, "Gemm", "Conv", "Shape")
_ENDS_OPERAND = (*_ENDS_SEARCH, "Softmax", *NORMALIZATIONS)
_LONGEST_PATH = 6  # nodes from a product to its Softmax, in an exact match
_REACH = 24  # nodes looked at on each side of a Softmax, for its scales, masks, guards and shuffles


class Scores(NamedTuple):
    product: Node
    path: tuple[tuple[Node, int], ...]
    """From the product to the Softmax: each scale, mask or reshape, and the slot where the scores enter it."""


def is_row_softmax(node: Node) -> bool:
    return node.op == "Softmax" and axis_of(node, 1 if node.graph.opset < 13 else -1) == node.output.rank - 1


def scores_of(softmax: Node) -> Scores | None:
    """The product behind a Softmax over the last axis, if no value on the way has another reader."""
    if not is_row_softmax(softmax):
        return None
    value = softmax.inputs[0]
    path: list[tuple[Node, int]] = []
    for _ in range(_LONGEST_PATH):
        node = value.producer
        if len(value.uses) != 1 or not node or node.graph is not softmax.graph:
            return None
        if node.op == "MatMul":
            return Scores(node, tuple(reversed(path))) if min(v.rank for v in node.inputs) > 1 else None
        if (slot := _scores_slot(node)) is None:
            return None
        path.append((node, slot))
        value = node.inputs[slot]
    return None


def _scores_slot(node: Node) -> int | None:
    """The input that takes the scores, if adding a number to a row of them only adds a number to the result's row."""
    if node.op == "Reshape":
        return 0 if node.inputs[0].shape[-1:] == node.output.shape[-1:] else None
    if scaling := Scaling.of(node):
        return scaling.slot if 0 < abs(scaling.factor) < math.inf else None
    if node.op == "Where":
        fills = [slot for slot in (1, 2) if scalar(node.inputs[slot]) == -math.inf]
        return 3 - fills[0] if fills else None
    if node.op == "Add":
        fits = [slot for slot, value in enumerate(node.inputs) if value.shape == node.output.shape and not value.const]
        return max(fits, key=lambda slot: bool(node.inputs[slot].made_by("MatMul", "Mul", "Div")), default=None)
    return None


def mixing_of(softmax: Node) -> Node | None:
    """The product of a Softmax's probabilities with the values, if it is their only reader."""
    mix = softmax.output.sole_consumer
    if not mix or mix.op != "MatMul" or mix.graph is not softmax.graph:
        return None
    return mix if mix.inputs[0] is softmax.output and mix.inputs[1].rank > 1 else None


def leads_to_softmax(value: Value, through: Callable[[Node], object], ops: tuple[str, ...] = ("Softmax",)) -> bool:
    """Whether a value goes only into one of `ops`, by way of nodes that `through` accepts."""
    for _ in range(_REACH):
        reader = value.sole_consumer
        if reader is None or not through(reader):
            return reader is not None and reader.op in ops
        value = reader.output
    return False


def multiplies_activations(node: Node) -> bool:
    return node.op in _PRODUCTS and not any(value.const for value in node.inputs)


def is_attention_product(node: Node) -> bool:
    """Whether a product of activations gives a Softmax its scores, or takes its probabilities."""
    if node.op != "MatMul" or not multiplies_activations(node):
        return False
    if node.inputs[0].made_by("Softmax", "Where"):
        return True
    return leads_to_softmax(node.output, lambda step: step.op in ("Add", "Mul", "Div", "Where"))


def _reaches(start: Node, direction: Callable[[Node], Iterable[Node | None]], is_goal: Callable[[Node], bool]) -> bool:
    """Whether a search in one direction finds a node, with no contraction on the way."""
    found = walks.reachable(
        [start], lambda node: direction(node) if node is start or node.op not in _ENDS_SEARCH else ()
    )
    return any(map(is_goal, itertools.islice(found, _REACH)))


def _is_attention_softmax(node: Node) -> bool:
    directions = (walks.producers, walks.readers)
    return node.op == "Softmax" and all(_reaches(node, each, multiplies_activations) for each in directions)


def is_in_attention(node: Node) -> bool:
    """Whether a node is one of an attention's products, or lies between them."""
    return any(_reaches(node, direction, _is_attention_softmax) for direction in (walks.producers, walks.readers))


def feeds_attention(value: Value) -> bool:
    """Whether a value reaches a product of activations, with no other product on the way.

    Only whole levels are searched, so that the answer does not depend on the order of readers, which saving changes.
    """

    def results(current: Value) -> list[Value]:
        return [node.output for node, _ in current.uses if node.outputs and node.op not in _ENDS_OPERAND]

    count = 0
    for level in walks.levels([value], results):
        count += len(level)
        if count > _REACH:
            break
        if any(multiplies_activations(reader) for current in level for reader, _ in current.uses):
            return True
    return False


def attention_nodes(model: Model) -> list[Node]:
    """Each Attention node, and each Softmax between two products of activations."""
    return [node for node in model.graph.walk() if node.op == "Attention" or _is_attention_softmax(node)]
