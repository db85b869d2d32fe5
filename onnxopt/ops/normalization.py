"""LayerNorm and RMSNorm over any axes, whether or not the model's opset has an operator for them."""

from __future__ import annotations

from typing import NamedTuple

from onnx import TensorProto

from onnxopt.graph import ABSENT, Builder, Node, Value
from onnxopt.ops.parameters import axis_of

COMPOSITE = "onnxopt::Normalization"
_STANDARD = {True: "LayerNormalization", False: "RMSNormalization"}
NORMALIZATIONS = (COMPOSITE, *_STANDARD.values())


class Normalization(NamedTuple):
    """(x - mean) / sqrt(variance + epsilon) * scale + bias, where the mean is taken as 0 unless `centered`."""

    axes: tuple[int, ...]
    epsilon: float
    centered: bool

    @staticmethod
    def of(node: Node) -> Normalization | None:
        """None for other operators, and for a node whose statistics are read or kept in another precision."""
        if node.op == COMPOSITE:
            return Normalization(node.attrs["axes"], node.attrs["epsilon"], bool(node.attrs["centered"]))
        if node.op not in NORMALIZATIONS or any(value.uses for value in node.outputs[1:]):
            return None
        statistics_type = node.attrs.get("stash_type", TensorProto.FLOAT)
        if statistics_type != TensorProto.FLOAT or node.output.dtype != node.inputs[0].dtype:
            return None
        axes = tuple(range(axis_of(node, -1), node.output.rank))
        return Normalization(axes, node.attrs.get("epsilon", 1e-5), node.op == _STANDARD[True])

    def is_trailing(self, rank: int) -> bool:
        return self.axes == tuple(range(rank - len(self.axes), rank))

    def build(self, b: Builder, x: Value, scale: Value = ABSENT, bias: Value = ABSENT) -> Value:
        """Build the standard operator if it can express this, and otherwise a composite that is lowered at the end."""
        op, normalized = _STANDARD[self.centered], x.shape[self.axes[0] :]
        fits = scale and all(value.shape == normalized for value in (scale, bias) if value)
        if fits and b.has(op) and self.is_trailing(x.rank) and (self.centered or not bias):
            return b.op(op, x, scale, bias, axis=-len(self.axes), epsilon=self.epsilon)
        return b.op(COMPOSITE, x, scale, bias, axes=self.axes, epsilon=self.epsilon, centered=int(self.centered))
