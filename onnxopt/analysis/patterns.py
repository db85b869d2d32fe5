"""Small patterns that several rules and cost models look for. Attention has a module of its own."""

from __future__ import annotations

import math
from typing import NamedTuple

from onnxopt.graph import Node, Value
from onnxopt.graph.dimensions import as_runtimes_see
from onnxopt.ops import axis_of, permutation, slice_ranges
from onnxopt.ops.crossing import SHUFFLE_OPS
from onnxopt.ops.normalization import NORMALIZATIONS


def scalar(value: Value) -> float | None:
    """The number in a constant of one element."""
    return float(value.const.array().reshape(-1)[0]) if value.const and value.const.size == 1 else None


def both_orders(node: Node | None) -> list[tuple[Value, Value]]:
    """The two operands of a commutative node, as they are and swapped. Empty if there is no node."""
    if node is None:
        return []
    first, second = node.inputs
    return [(first, second), (second, first)]


class Scaling(NamedTuple):
    """x * c, c * x or x / c, for a constant c of one element."""

    node: Node
    slot: int
    """The input that x is."""

    @staticmethod
    def of(node: Node | None) -> Scaling | None:
        if node is None or node.op not in ("Mul", "Div"):
            return None
        for slot in (0, 1) if node.op == "Mul" else (0,):
            number = node.inputs[1 - slot].const
            if number and number.size == 1:
                return Scaling(node, slot)
        return None

    @property
    def x(self) -> Value:
        return self.node.inputs[self.slot]

    @property
    def factor(self) -> float:
        number = scalar(self.node.inputs[1 - self.slot])
        assert number is not None
        if self.node.op == "Mul":
            return number
        return 1 / number if number else math.inf


def is_plain_product(node: Node) -> bool:
    """Whether a node is a MatMul, or a Gemm that neither scales nor transposes its first operand."""
    if node.op not in ("MatMul", "Gemm") or node.attrs.get("transA") or node.attrs.get("alpha", 1) != 1:
        return False
    return not node.input(2) or node.attrs.get("beta", 1) == 1


def keeps_rows(node: Node) -> bool:
    """Whether each row of the result, along its last axis, is a row of the first operand."""
    x = node.inputs[0]
    if x.shape[-1:] != node.output.shape[-1:]:
        return False
    match node.op:
        case "Transpose":
            return permutation(node)[-1] == x.rank - 1
        case "Slice":
            return x.rank - 1 not in slice_ranges(node)
        case "Gather":
            return axis_of(node) != x.rank - 1
    return node.op in (*SHUFFLE_OPS, "Expand")


def is_residual_sum(node: Node) -> bool:
    """Whether a node adds two activations that ONNX Runtime sees as having one shape, [batch, length, width]."""
    if node.op != "Add" or any(value.const or len(value.type.shape or ()) != 3 for value in node.inputs):
        return False
    first, second = (value.shape for value in node.inputs)
    if first == second:
        return True
    seen = as_runtimes_see((*first, *second), node.graph)
    return seen[:3] == seen[3:]


def is_skip_connection(node: Node | None) -> bool:
    """Whether ONNX Runtime would fuse a node into the normalization that is its only reader."""
    if node is None or node.op != "Add":
        return False
    reader = node.output.sole_consumer
    return reader is not None and reader.op in NORMALIZATIONS and is_residual_sum(node)
