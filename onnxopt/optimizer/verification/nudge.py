"""A model with its weights moved in their last bit. How far that moves an output shows how it amplifies rounding."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import numpy as np
from onnx import TensorProto

from onnxopt.graph import Array, Model, Node, Tensor, Value

_WEIGHT_OPERANDS = {
    **dict.fromkeys(("Conv", "ConvTranspose", "Gemm", "MatMul"), slice(2)),
    **dict.fromkeys(("GRU", "LSTM", "RNN"), slice(1, 3)),
    "Einsum": slice(None),
}
_COPIES = ("Concat", "Flatten", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze")
"""Exporters leave these between a weight and its reader."""


def nudge(model: Model, seed: int) -> bool:
    """Move the fp32 weights up, down or not at all. Says whether there are any.

    Those of the normalizations count too, since a quantized model may have no others.
    """
    operands = [value for node in model.graph.walk() for value in _weight_operands(node)]
    found = False
    for index, value in enumerate(list(_sources(operands))):
        weights = value.const or value.default
        if not weights or weights.dtype != TensorProto.FLOAT:
            continue
        moved = Tensor.derived(weights.shape, functools.partial(_nudged, (seed, index)), weights)
        if value.producer:  # a Constant node would be saved with its own tensor
            value.producer.graph.replace(value, Value(const=moved))
        elif value.const:
            value.const = moved
        else:
            value.default = moved
        found = True
    return found


def _weight_operands(node: Node) -> list[Value]:
    if node.op.endswith("Normalization"):
        return node.inputs
    return node.inputs[_WEIGHT_OPERANDS.get(node.op, slice(0))]


def _sources(values: list[Value]) -> Iterator[Value]:
    """The values that these are copies of, each once."""
    pending, seen = values[::-1], set[Value]()
    while pending:
        value = pending.pop()
        if value in seen:
            continue
        seen.add(value)
        if copy := value.made_by(*_COPIES):
            pending += copy.inputs
        else:
            yield value


def _nudged(seed: tuple[int, int], weights: Array) -> Array:
    with np.errstate(all="ignore"):
        towards = weights * np.random.default_rng(seed).integers(0, 3, weights.shape, np.int8)
        return np.where(np.isfinite(weights), np.nextafter(weights, towards), weights)
