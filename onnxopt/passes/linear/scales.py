"""Moves the scalar factors around a product of activations to its smaller operand."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from onnxopt.analysis import walks
from onnxopt.analysis.attention import multiplies_activations
from onnxopt.analysis.example_sizes import ExampleSizes
from onnxopt.analysis.numerics import is_representable, may_rescale
from onnxopt.analysis.patterns import Scaling
from onnxopt.graph import Node, Value
from onnxopt.ops.crossing import SHUFFLE_OPS
from onnxopt.passes.linear.affine import Affine
from onnxopt.passes.rules import Refusal, Rewrite, Rewriter, regrouping, rule
from onnxopt.passes.shuffles.chains import replayed

_COPIES = (*SHUFFLE_OPS, "Expand", "Tile", "Gather")
_LONGEST_PATH = 6


def _scale(node: Node | None) -> Scaling | None:
    """A scaling that may move: of floats, by an ordinary number, and with no change of shape."""
    scaling = Scaling.of(node)
    return scaling if scaling and Affine.of(node) else None


class _Operand(NamedTuple):
    """An operand of a product: `copies` of `top`, which may be a scaled value."""

    top: Value
    copies: list[Node]
    scale: Scaling | None

    @staticmethod
    def of(value: Value, sizes: ExampleSizes) -> _Operand:
        def only_copies(node: Node) -> bool:
            return node.op in _COPIES and sizes.elements(node.inputs[0]) <= sizes.elements(node.output)

        top, copies = walks.private_path(value, only_copies, _LONGEST_PATH)
        return _Operand(top, copies, _scale(top.producer) if len(top.uses) == 1 else None)

    @property
    def unscaled(self) -> Value:
        return self.scale.x if self.scale else self.top


@rule("MatMul", "Einsum", enables=("affine",))
@regrouping
def scale_smaller_operand(node: Node, rw: Rewriter) -> Rewrite:
    """(s(x * a) @ t(y * b)) * c -> s(x * abc) @ t(y), where s and t only copy, and s(x) is the smaller operand."""
    if len(node.inputs) != 2 or not multiplies_activations(node):
        return Refusal("it is no product of two activations")
    operands = [_Operand.of(value, rw.sizes) for value in node.inputs]
    after = _scale(node.output.sole_consumer)
    if after and after.node.graph is not node.graph:
        after = None
    slot = min((0, 1), key=lambda at: rw.sizes.elements(node.inputs[at]))
    smaller, larger = operands[slot], operands[1 - slot]
    if not larger.scale and not after:
        return Refusal("nothing but its smaller operand is scaled")
    if smaller.top.made_by("DequantizeLinear"):
        return Refusal("the scale would come between the members of a quantized group")
    moved = math.prod(scale.factor for scale in (larger.scale, after) if scale)
    factor = moved * (smaller.scale.factor if smaller.scale else 1)
    if not is_representable(np.array(factor), node.output.dtype):
        return Refusal("the factors together would leave their type's range")
    scaling = rw.node("Mul", [smaller.unscaled, rw.scalar(factor, node.output.dtype)], 1, {})
    if not may_rescale(scaling, factor) or (after and not may_rescale(node, after.factor)):
        return Refusal("the scaled operand could leave its type's range")
    scaled, other = replayed(rw, smaller.copies, scaling.output), replayed(rw, larger.copies, larger.unscaled)
    inputs = (other, scaled) if slot else (scaled, other)
    return {after.node.output if after else node.output: rw.like(node, *inputs).output}
