"""Moving outliers from activations into weights, known as SmoothQuant.

A few outlier channels would take all the codes of an activation that has one step. But

    x @ W + b = ((x − shift) / scale) @ (scale × W) + (b + shift @ W)

for any scale and shift per channel, and weights have a step for each filter, and error feedback.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from onnxopt.graph import Array, Builder, Node, Value
from onnxopt.precision.quantization.sites import Site

_NORMS = ("LayerNormalization", "RMSNormalization", "::SimplifiedLayerNormalization")
_REGROUPS = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")


class Smoothing(NamedTuple):
    scale: Array
    shift: Array

    @property
    def passes(self) -> int:
        """Over the activation, unless it is folded."""
        return int((self.scale != 1).any()) + int(self.shift.any())

    def apply(self, x: Array) -> Array:
        return np.asarray((x - self.shift) / self.scale)


def balance(reach: Array, weight: Array, strength: float) -> Array:
    """Each channel's scale, from the magnitudes of its activations and weights. Strength 1 equalizes the activations.

    A channel that was small in calibration may not stay so, so none counts as much smaller than the median.
    """

    def floored(magnitudes: Array, share: float) -> Array:
        return np.asarray(np.maximum(magnitudes, share * np.median(magnitudes) + 1e-3 * magnitudes.max() + 1e-12))

    scale = floored(reach, 0.7) ** strength / floored(weight, 0.2) ** min(strength, 1 - strength)
    return np.asarray(scale / np.median(scale), np.float32)


class Affine(NamedTuple):
    """The gain and offset per channel that end a normalization. A smoothing can be folded into them at no cost."""

    node: Node
    """A normalization, or the Mul of a decomposed one."""
    addition: Node | None
    """The Add of the offset, where that is a node of its own."""

    @property
    def output(self) -> Value:
        return (self.addition or self.node).output

    @property
    def takes_shift(self) -> bool:
        return self.addition is not None or self.node.op == "LayerNormalization"

    def fold(self, b: Builder, smoothing: Smoothing) -> Value:
        """What gives the smoothed activation in place of `output`."""
        slot = 1 if self.node.inputs[1].const else 0
        x, gain = self.node.inputs[1 - slot], _vector([self.node.inputs[slot]])
        new_gain = b.constant((gain / smoothing.scale).astype(gain.dtype))
        offset = _vector(self.addition.inputs if self.addition else self.node.inputs[2:])
        new_offset = b.constant(smoothing.apply(offset).astype(gain.dtype))
        if self.addition:
            return b.op("Add", b.like(self.node, x, new_gain).output, new_offset)
        return b.like(self.node, x, new_gain, *([new_offset] if self.takes_shift else [])).output


def _vector(values: Sequence[Value]) -> Array:
    """The constant among these, or 0."""
    return next((value.const.array() for value in values if value.const), np.zeros(1, np.float32))


def affine_before(site: Site) -> Affine | None:
    """The one that makes a site's activation, if nothing else reads its elements."""
    if site.is_pixel:
        return None
    value, readers, channels = site.x, len(site.heads), site.projections[0].channels
    while _count_readers(value) == readers and (node := value.made_by(*_REGROUPS)):
        value, readers = node.inputs[0], 1
    if _count_readers(value) != readers or (value.type.shape or ())[-1:] != (channels,):
        return None

    def is_vector(operand: Value) -> bool:
        return operand.const is not None and operand.const.shape == (channels,)

    node, addition = value.producer, value.made_by("Add")
    if addition and any(map(is_vector, addition.inputs)):
        inner = addition.inputs[is_vector(addition.inputs[0])]
        node = inner.made_by("Mul") if inner.sole_consumer else None
    if node and node.op == "Mul" and sum(map(is_vector, node.inputs)) == 1:
        return Affine(node, addition)
    is_norm = node and node.op in _NORMS and not any(result.uses for result in node.outputs[1:])
    return Affine(node, None) if node and is_norm and all(map(is_vector, filter(None, node.inputs[1:]))) else None


def _count_readers(value: Value) -> int:
    return sum(reader.op not in ("Shape", "Size") for reader, _ in value.uses)
