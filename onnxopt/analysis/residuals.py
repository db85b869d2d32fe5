"""The residual sums that ONNX Runtime fuses with the normalization after them."""

from __future__ import annotations

from onnxopt.graph import Value
from onnxopt.graph.dimensions import as_runtimes_see


def is_skip_connection(value: Value) -> bool:
    """Whether ONNX Runtime would fuse the Add that makes this value into a LayerNorm that reads it."""
    add = value.made_by("Add")
    if not add or len(value.uses) != 1 or value.rank != 3 or any(operand.const for operand in add.inputs):
        return False
    first, second = (operand.shape for operand in add.inputs)
    if first == second or len(first) != len(second):
        return first == second
    seen = as_runtimes_see((*first, *second), add.graph)
    return seen[: len(first)] == seen[len(first) :]
