"""The masks of a Softmax, whose large negative numbers 16 bits either cannot hold, or add too coarsely.

A row that is masked entirely, as left padding makes it, shows the difference. In fp32, `s - 1e9` absorbs the scores
and the row comes out uniform, while `s - 1e4` keeps them. No one number does both in fp16, and what it does depends on
whether the runtime rounds the sum. So a mask that is known only at run time is *shifted* in fp32, once for all layers:

    softmax(s + m) = softmax(s * alive + (m - top))     top = max(m) of each row, and alive = 0 where top absorbs s

Where several masks meet the scores one after another, the additions and the Softmax stay in fp32.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from onnxopt.analysis import walks
from onnxopt.analysis.bodies import body_of
from onnxopt.graph import Node, Value
from onnxopt.precision.half.paths import CONTRACTIONS, moves
from onnxopt.precision.half.recast import ABSORBING, FLOAT, Edge, Mask, data_slots

_MASKING = ("Add", "Where")  # like the moves: a huge negative operand gives a huge negative result, or none
MAKES_MASKS = (*_MASKING, "Div", "Max", "Min", "Mul", "Neg", "ScatterND", "Sub")
_LEAST_FILL, _FUSED_FILL = 2.0**6, 10000
_ATTENTION_MASK = 3  # its slot


def _is_read_only_by(edges: set[Edge], value: Value) -> bool:
    return all(use in edges or use[0].op in ("Shape", "Size") for use in value.uses)


def only_softmaxed(order: Sequence[Node]) -> set[Edge]:
    """The operands that reach nothing but Softmax, and that by additions and moves alone."""
    edges: set[Edge] = set()
    for node in reversed(order):
        if node.op == "Attention":
            edges.add((node, _ATTENTION_MASK))
        elif body := body_of(node):
            inner = only_softmaxed(list(body.sorted()))
            edges.update((node, slot) for slot in data_slots(node) if _is_read_only_by(inner, body.inputs[slot]))
        elif node.op == "Softmax" or (
            (moves(node) or node.op in _MASKING)
            and all(_is_read_only_by(edges, value) for value in node.outputs)
            and all(value.dtype == FLOAT for value in node.outputs)
        ):
            edges.update((node, slot) for slot in data_slots(node))
    return edges


class RunTimeMasks(NamedTuple):
    shifted: dict[Edge, Mask]
    makers: set[Node]
    """The nodes that compute the shifted masks, which they must do in fp32."""
    stacked: set[Node]
    """Each Softmax whose masks cannot be shifted, with the nodes that apply them."""


def run_time_masks(order: Sequence[Node], from_shapes: Collection[Value], softmaxed: Collection[Edge]) -> RunTimeMasks:
    """How to treat the masks that depend on the inputs' values, and so may hide a whole row."""
    fills, found = _Fills(order, from_shapes), RunTimeMasks({}, set(), set())
    for node in order:
        if node.op == "Attention" and node.input(_ATTENTION_MASK) in fills.varying and _has_plain_rows(node):
            edge: Edge | None = (node, _ATTENTION_MASK)
        elif node.op == "Softmax" and node.inputs[0] in fills.varying and not fills.is_one_choice(node.inputs[0]):
            edge = fills.sole_mask(node)
        else:
            continue
        if edge and _is_fused_by_runtime(edge, fills):
            continue
        if edge and edge in softmaxed and node.graph.opset >= 11:
            mask = edge[0].inputs[edge[1]]
            found.shifted[edge] = Mask.ABSORBING if fills.sizes[mask] >= ABSORBING else Mask.SHIFTED
            found.makers.update(fills.makers(mask))
        elif node.op == "Softmax" and node.inputs[0].producer:
            makers = fills.makers(node.inputs[0])
            found.stacked.update([node], (maker for maker in makers if maker.output in fills.scores))
            found.makers.update(makers)
    return found


def _is_fused_by_runtime(edge: Edge, fills: _Fills) -> bool:
    """ONNX Runtime fuses attention around `(1 - keys) * -10000`, only in that form, and adds it in fp32 there."""
    mask = edge[0].inputs[edge[1]]
    product = mask.made_by("Mul")
    is_by_key = len(mask.shape) == 4 and mask.shape[1:3] == (1, 1)
    return is_by_key and fills.sizes[mask] == _FUSED_FILL and bool(product and product.inputs[0].made_by("Sub"))


def _has_plain_rows(attention: Node) -> bool:
    """Whether the mask has a row for each query, and no causal mask is applied as well."""
    queries, mask = attention.inputs[0], attention.inputs[_ATTENTION_MASK]
    return len(queries.type.shape or ()) == 4 and bool(mask.type.shape) and not attention.attrs.get("is_causal")


class _Fills:
    """Follows large constants, and inputs that may hold them, through the arithmetic before each Softmax."""

    def __init__(self, order: Sequence[Node], from_shapes: Collection[Value]) -> None:
        self.sizes: dict[Value, float] = {}
        """The largest fill that each value may hold."""
        self.varying: set[Value] = set()
        """Those in which the inputs' values decide where it stands."""
        self.scores: set[Value] = set()
        """What comes from a contraction."""
        wanted = {node.input(0) for node in order if node.op == "Softmax"}
        wanted |= {node.input(_ATTENTION_MASK) for node in order if node.op == "Attention"}
        for node in reversed(order):
            if _makes_masks(node) and not wanted.isdisjoint(node.outputs):
                wanted.update(node.inputs)
        for value in wanted:
            if value.dtype == FLOAT:
                self._start(value)
        for node in order:
            if node.op in CONTRACTIONS or any(value in self.scores for value in node.inputs if value.dtype == FLOAT):
                self.scores.update(node.outputs)
            if _makes_masks(node) and not wanted.isdisjoint(node.outputs):
                self._follow(node, from_shapes)

    def _start(self, value: Value) -> None:
        fill = value.made_by("ConstantOfShape")
        if tensor := fill.attrs.get("value") if fill else value.const:
            size = float(np.abs(tensor.array()).max(initial=0))
        else:
            size = 0 if value.producer else np.inf
        if size >= _LEAST_FILL:
            self.sizes[value] = size
            if not tensor:
                self.varying.add(value)

    def _follow(self, node: Node, from_shapes: Collection[Value]) -> None:
        if not (filled := [value for value in node.inputs if value in self.sizes]):
            return
        self.sizes.update(dict.fromkeys(node.outputs, max(self.sizes[value] for value in filled)))
        choosers = node.inputs[:1] if node.op == "Where" else [] if node.op == "Add" else node.inputs
        is_chosen = any(value and not (value.const or value in from_shapes or value in filled) for value in choosers)
        if is_chosen or not self.varying.isdisjoint(filled):
            self.varying.update(node.outputs)

    def is_one_choice(self, value: Value) -> bool:
        """Whether each element is a score or one constant. A fully masked row is then uniform in any type."""
        choice = walks.source(value, "Cast", "Identity", "Reshape", "Transpose").made_by("Where")
        filled = [each for each in choice.inputs if each in self.sizes] if choice else []
        return len(filled) == 1 and filled[0] not in self.varying and filled[0] not in self.scores

    def sole_mask(self, softmax: Node) -> Edge | None:
        """The operand that is added to unmasked scores, if its last axis is the one that is normalized."""
        value = softmax.inputs[0]
        shape = value.type.shape or ()
        if softmax.attrs.get("axis", -1 if softmax.graph.opset >= 13 else 1) not in (-1, len(shape) - 1):
            return None
        while (node := value.made_by("Cast", "Identity", "Reshape")) and shape:
            value = node.inputs[0]
            if (value.type.shape or ())[-1:] != shape[-1:]:
                return None
        if not (addition := value.made_by("Add")):
            return None
        slots = [slot for slot, operand in enumerate(addition.inputs) if operand in self.sizes]
        mask = addition.inputs[slots[0]]
        return (addition, slots[0]) if len(slots) == 1 and mask.type.shape and mask not in self.scores else None

    def makers(self, value: Value) -> set[Node]:
        """The nodes through which fills reach a value."""
        return set(walks.reachable([value.producer], lambda node: [v.producer for v in node.inputs if v in self.sizes]))


def _makes_masks(node: Node) -> bool:
    return moves(node) or node.op in MAKES_MASKS
