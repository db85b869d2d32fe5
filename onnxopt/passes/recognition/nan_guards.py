"""Drops the NaN guard that exporters put after an attention's Softmax for fully masked rows."""

from __future__ import annotations

import numpy as np

from onnxopt.analysis.attention import scores_of
from onnxopt.analysis.numerics import cannot_overflow, float_inputs, may_be_infinite, raw_inputs
from onnxopt.graph import Node
from onnxopt.ops.crossing import past_shuffles
from onnxopt.passes.rules import Refusal, Rewrite, Rewriter, rule


@rule("Where")
def drop_nan_guard(node: Node, rw: Rewriter) -> Rewrite:
    """where(isnan(p), c, p) -> p for p = softmax(q @ k + mask), when the constant mask leaves every row something."""
    test, p = node.inputs[0].made_by("IsNaN"), node.inputs[2]
    softmax = p.made_by("Softmax")
    if not test or test.inputs[0] is not p or not softmax or p.shape != node.output.shape:
        return Refusal("it guards no Softmax")
    if not (scores := scores_of(softmax)):
        return Refusal("it guards no attention")
    unmasked = [scores.product, *(step for step, _ in scores.path if step.op != "Add")]
    if not all(cannot_overflow(step.output) for step in unmasked):
        return Refusal("the scores could overflow, and the guard would then have work to do")
    masks = [step.inputs[1 - slot] for step, slot in scores.path if step.op == "Add"]
    if len(masks) > 1 or any(step.op == "Where" for step, _ in scores.path) or not all(mask.const for mask in masks):
        return Refusal("the mask is only known at run time")
    for tensor in filter(None, (mask.const for mask in masks)):
        mask = np.atleast_1d(tensor.array())
        is_last = scores.path[-1][0].op == "Add"
        if not (is_last and (mask < np.inf).all() and (mask > np.finfo(np.float16).min / 2).any(axis=-1).all()):
            return Refusal("the mask may hide a whole row")
    if _may_catch_nan(node, scores.product):
        return Refusal("the queries or the keys may be NaN or infinite where the values are not")
    return p


def _may_catch_nan(guard: Node, product: Node) -> bool:
    """Whether the guard could keep a NaN out of the result. It cannot if the values have the same NaN."""
    if any(map(may_be_infinite, product.inputs)):
        return True
    if not (sources := raw_inputs(product.inputs[0]) | raw_inputs(product.inputs[1])):
        return False
    probabilities = past_shuffles(guard.output)
    mix = probabilities.sole_consumer
    if not mix or mix.op != "MatMul" or mix.inputs[0] is not probabilities:
        return True
    return not sources <= float_inputs(mix.inputs[1])
