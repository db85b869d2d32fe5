"""The inputs that choose what a model does, and the values that make it choose otherwise."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from onnx import TensorProto

from onnxopt.data.specs import InputSpec, around
from onnxopt.graph import Model, Node, Value

_COMPARISONS = ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")
_MOST_ELEMENTS = 8  # of a switch, and of a constant that one is compared with
_LARGEST = 1 << 17  # a larger number stands for "no limit", and would be costly to run with
_MOST_STEPS = 12  # from an input to a comparison


@dataclass(frozen=True)
class Condition:
    """What an If's choice may depend on, and the numbers that it is held against."""

    inputs: Sequence[str]
    thresholds: Sequence[float]


def settings_of(spec: InputSpec, value: Value) -> tuple[float, ...]:
    """Both values of a flag, or those at and around what a single number is compared with."""
    if spec.dtype is None or spec.is_sequence or spec.shape is None:
        return ()
    is_one_per_row = len(spec.shape) == 1 and isinstance(spec.shape[0], str)
    sizes = [dim if isinstance(dim, int) else math.inf for dim in spec.shape]
    if not is_one_per_row and math.prod(sizes) > _MOST_ELEMENTS:
        return ()
    if spec.dtype.kind == "b":
        return 0, 1
    return around(_compared_with(value)) if math.prod(sizes) == 1 else ()


def _compared_with(value: Value) -> list[float]:
    """A number that is cast to a flag counts as compared with 0."""
    thresholds: list[float] = []
    carriers = [value]
    for carrier in carriers:
        for node in carrier.consumers:
            if node.op in _COMPARISONS:
                thresholds += _constants(node)
            elif node.op in ("Cast", "Identity", "Reshape", "Squeeze", "Unsqueeze") and len(carriers) < _MOST_STEPS:
                carriers.append(node.output)
                if node.op == "Cast" and node.attrs["to"] == TensorProto.BOOL:
                    thresholds.append(0)
    return thresholds


def _constants(comparison: Node) -> list[float]:
    tensors = (value.const for value in comparison.inputs if value.const and value.const.size <= _MOST_ELEMENTS)
    numbers = (n for tensor in tensors if tensor.numpy_dtype.kind in "iuf" for n in tensor.array().reshape(-1).tolist())
    return [number for number in numbers if abs(number) <= _LARGEST]


def condition_of(branching: Node, model: Model) -> Condition:
    inputs, thresholds = set(model.graph.inputs), []
    values = [branching.inputs[0]]
    seen = set(values)
    for value in values:
        node = value.producer or _owner_of(value, branching)
        if node and node.op in _COMPARISONS:
            thresholds += _constants(node)
        for operand in node.operands() if node else ():
            if operand not in seen:
                seen.add(operand)
                values.append(operand)
    return Condition([value.name or "" for value in values if value in inputs], [*thresholds, 0])


def _owner_of(value: Value, inner: Node) -> Node | None:
    """The Loop or Scan whose body has this value as an input."""
    while owner := inner.graph.owner:
        if value in inner.graph.inputs:
            return owner
        inner = owner
    return None
