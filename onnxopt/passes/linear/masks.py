"""Drops attention masks that hide nothing, and sums the others once for all layers."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from onnxopt.analysis.attention import leads_to_softmax
from onnxopt.analysis.numerics import has_fp32_range, is_moderate
from onnxopt.analysis.uniform import sole_element
from onnxopt.graph import Node, Value
from onnxopt.layout import Shuffle
from onnxopt.layout.labels import Blocked
from onnxopt.ops.crossing import as_shuffle, chain, cross
from onnxopt.passes.rules import Refusal, Rewrite, Rewriter, regrouping, rule
from onnxopt.passes.shuffles.chains import shuffled

_MOST_LAYERS = 256


def _is_scores(value: Value) -> bool:
    """Whether only a Softmax sees a value, through sums, choices and shuffles. It cannot tell the sign of a zero."""
    return leads_to_softmax(value, lambda step: step.op in ("Add", "Where", "Cast") or as_shuffle(step))


@rule("Add", "Where")
def drop_empty_mask(node: Node, rw: Rewriter) -> Rewrite:
    """softmax(s + zeros), softmax(where(all true, s, c)) -> softmax(s), however the mask is computed."""
    if not _is_scores(node.output):
        return Refusal("it masks no scores")
    if node.op == "Where":
        condition = sole_element(node.inputs[0])
        unmasked = [] if condition is None else [node.inputs[1 if condition else 2]]
    else:
        unmasked = [node.inputs[1 - slot] for slot in (0, 1) if sole_element(node.inputs[slot]) == 0]
    if not unmasked:
        return Refusal("the mask may hide something")
    return unmasked[0] if unmasked[0].shape == node.output.shape else Refusal("the mask may broadcast the scores")


class _TwoAddends(NamedTuple):
    """s(scores + first) + second."""

    scores: Value
    scores_view: Shuffle
    first: Value
    first_view: Shuffle | None
    second: Value

    @staticmethod
    def of(outer: Node) -> _TwoAddends | None:
        if outer.op != "Add" or not _is_scores(outer.output):
            return None
        for slot, operand in enumerate(outer.inputs):
            top, shuffle = chain(operand, private=True)
            inner = top.made_by("Add") if len(top.uses) == 1 and not shuffle.steps else None
            if inner and inner.graph is outer.graph and (at := _scores_slot(inner)) is not None:
                try:
                    views = cross(inner, 2, shuffle).shuffles
                except Blocked:
                    return None
                if (view := views[at]) and (operand is top or view.target == operand.shape):
                    first, second = inner.inputs[1 - at], outer.inputs[1 - slot]
                    return _TwoAddends(inner.inputs[at], view, first, views[1 - at], second)
        return None

    @property
    def addends(self) -> tuple[Value, Shuffle | None, Value]:
        return self.first, self.first_view, self.second


def _scores_slot(add: Node) -> int | None:
    """The operand that comes from a product, scaled or not, and has every axis."""
    for slot, value in enumerate(add.inputs):
        scale = value.made_by("Mul", "Div")
        sources = scale.inputs if scale else [value]
        if value.rank == add.output.rank and any(chain(source)[0].made_by("MatMul", "Einsum") for source in sources):
            return slot
    return None


def _may_cancel(addend: Value) -> bool:
    """A very negative mask absorbs the scores in any order of addition, unless a large positive constant cancels it."""
    return bool(addend.const and not is_moderate(np.maximum(addend.const.array(), 0), addend.dtype))


@rule("Add")
@regrouping
def sum_masks_first(node: Node, rw: Rewriter) -> Rewrite:
    """softmax(s(x + a) + b) -> softmax(s(x) + (s(a) + b)), in all the layers that add the same a and b."""
    if not (own := _TwoAddends.of(node)):
        return Refusal("it is not the second addend of any scores")
    if not has_fp32_range(node.output.dtype) or _may_cancel(own.first) or _may_cancel(own.second):
        return Refusal("the addends could overflow or cancel")
    first = shuffled(rw, own.first, own.first_view) if own.first_view else own.first
    total = rw.op("Add", first, own.second)
    readers = own.second.consumers if len(own.second.uses) <= _MOST_LAYERS else [node]
    layers = {reader: _TwoAddends.of(reader) for reader in readers if reader.graph is node.graph}
    return {
        reader.output: rw.op("Add", shuffled(rw, layer.scores, layer.scores_view), total)
        for reader, layer in layers.items()
        if layer and layer.addends == own.addends
    }
