"""Matches constant scales and shifts in any form, and moves their constants across a shuffle."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from onnxopt.analysis.numerics import is_moderate, is_ordinary
from onnxopt.graph import Array, Node, Value
from onnxopt.layout import Shuffle
from onnxopt.layout.labels import Blocked, Operand, Role, Signature, arrange, position, shuffle_of

AFFINE_OPS = ("Add", "Sub", "Mul", "Div", "Neg", "BatchNormalization")
_DTYPES = (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16)
_MOST_ELEMENTS = 1 << 16


class Affine(NamedTuple):
    """x * scale + shift. Both have x's rank and are float64; None is no operation at all."""

    x: Value
    scale: Array | None
    shift: Array | None

    @staticmethod
    def of(node: Node | None) -> Affine | None:
        if node is None or node.op not in AFFINE_OPS or node.output.dtype not in _DTYPES:
            return None
        varying = [slot for slot, value in enumerate(node.inputs) if not value.const]
        if len(varying) != 1 or (x := node.inputs[varying[0]]).type.shape is None or x.shape != node.output.type.shape:
            return None
        tensors = [value.const for value in node.inputs if value.const]
        if any(not 0 < tensor.size <= _MOST_ELEMENTS for tensor in tensors):
            return None
        with np.errstate(all="ignore"):
            terms = _terms(node, varying[0], [tensor.array().astype(np.float64) for tensor in tensors], x.rank)
        if not terms or not all(is_ordinary(term) for term in terms if term is not None):
            return None
        scale, shift = (None if t is None else t.reshape((1,) * (x.rank - t.ndim) + t.shape) for t in terms)
        return Affine(x, scale, shift)

    @property
    def factor(self) -> float | None:
        """The one number that it multiplies by, if it does nothing else."""
        if self.shift is None and self.scale is not None and self.scale.size == 1:
            return float(self.scale.item())
        return None

    def then(self, outer: Affine) -> Affine | None:
        """Both as one, unless this one's shift is too large to multiply out."""
        scale, shift = self.scale, self.shift
        if outer.scale is not None:
            scale = outer.scale if scale is None else scale * outer.scale
            shift = None if shift is None else shift * outer.scale
        if not all(is_moderate(term, self.x.dtype) for term in (self.shift, shift) if term is not None):
            return None
        if outer.shift is not None:
            shift = outer.shift if shift is None else shift + outer.shift
        return Affine(self.x, scale, shift)

    def along(self, shuffle: Shuffle, axis: int) -> tuple[Array | None, Array | None] | None:
        """The scale and the shift as vectors along one axis of shuffle(x), if they vary along no other."""
        vectors = []
        for term in (self.scale, self.shift):
            moved = None if term is None else carried(term, shuffle)
            if term is not None and (moved is None or moved.size not in (1, moved.shape[axis])):
                return None
            vectors.append(None if moved is None else moved.reshape(-1))
        return vectors[0], vectors[1]


def _terms(node: Node, slot: int, constants: list[Array], rank: int) -> tuple[Array | None, Array | None] | None:
    match node.op:
        case "Neg":
            return np.array(-1.0), None
        case "Add":
            return None, constants[0]
        case "Sub":
            return (np.array(-1.0), constants[0]) if slot else (None, -constants[0])
        case "Mul":
            return constants[0], None
        case "Div":
            return None if slot else (np.asarray(1 / constants[0]), None)
    if slot or len(node.outputs) > 1 or node.attrs.get("training_mode") or not node.attrs.get("spatial", 1) or rank < 2:
        return None
    gamma, beta, mean, variance = (vector.reshape(-1, *[1] * (rank - 2)) for vector in constants)
    scale = gamma / np.sqrt(variance + node.attrs.get("epsilon", 1e-5))
    return (scale, beta - mean * scale) if is_moderate(mean * scale, node.output.dtype) else None


def carried(constant: Array, shuffle: Shuffle) -> Array | None:
    """Rearrange a constant that broadcasts against x, and has its rank, so that it broadcasts against shuffle(x)."""
    if constant.size == 1:
        return constant.reshape((1,) * len(shuffle.target))
    labels = tuple(range(constant.ndim))
    try:
        signature = Signature((Operand(shuffle.source, labels), Operand(constant.shape, labels)))
        arranged = arrange(signature, 0, shuffle)
        result: Array = shuffle_of(arranged, 1, arranged.axes).apply(constant)
    except Blocked:
        return None
    return result


def resized(shuffle: Shuffle, source_axis: int, target_axis: int, size: int) -> Shuffle | None:
    """The shuffle for a tensor with another size along an axis, if it moves that axis whole to `target_axis`."""
    labels = tuple(range(len(shuffle.source)))
    shape = (*shuffle.source[:source_axis], size, *shuffle.source[source_axis + 1 :])
    try:
        signature = Signature((Operand(shuffle.source, labels), Operand(shape, labels)), {source_axis: Role.INDEXED})
        arranged = arrange(signature, 0, shuffle)
        axes = arranged.completed(arranged.axes, labels)
        fits = len(axes) == len(arranged.axes) and position(axes, source_axis) == target_axis
        return shuffle_of(arranged, 1, axes) if fits else None
    except Blocked:
        return None
