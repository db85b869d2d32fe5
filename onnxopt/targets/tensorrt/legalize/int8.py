"""Products of quantized tensors, in the one form that TensorRT runs in eight bits: int8 with no zero point.

Each operand is a tensor of int8 with a zero point and a scale. A uint8 one is first shifted by 128, and so is its zero
point. If the zero points a0 and b0 and the scales s and t are uniform along the summed axes, they leave the sum:

    Σ s (a − a0) t (b − b0) = s t (Σ a b − a0 Σ b − b0 Σ (a − a0))

The first sum is TensorRT's int8 kernel. The second is a constant where b is weights, and the third is needed only where
they are asymmetric too. All three are sums of integers, which fp32 holds exactly up to 2^24. The integers stay the ones
that the model computed: no quantizer gets another scale, and no shift moves in front of its rounding.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from onnxopt.graph import ABSENT, Array, Node, NotConstant, Tensor, Value
from onnxopt.ops import conv_geometry
from onnxopt.ops.parameters import numbers
from onnxopt.passes.rules import Refusal, Rewrite, Rewriter, rule
from onnxopt.targets.tensorrt.legalize.quantized import (
    EIGHT_BITS,
    SHIFTS,
    as_integers,
    is_native,
    stored_in_int8,
    unscaled,
)
from onnxopt.targets.tensorrt.legalize.rules import legalizer
from onnxopt.targets.tensorrt.legalize.tensors import chained

FLOAT, INT8 = TensorProto.FLOAT, TensorProto.INT8


class _Quantized(NamedTuple):
    """transpose((integers − zero) × scale). A parameter is ABSENT, a scalar, or has the rank of the integers."""

    integers: Value
    zero: Value
    scale: Value = ABSENT
    perm: tuple[int, ...] | None = None

    def transposed(self, perm: Sequence[int]) -> _Quantized:
        earlier = self.perm or range(len(perm))
        return self._replace(perm=tuple(earlier[axis] for axis in perm))


class _Operand(NamedTuple):
    """(integers − zero) × scale, in floats, where the integers are in the range of int8."""

    integers: Value
    zero: Value
    scale: Value
    weights: Tensor | None
    """The integers, if they are constant. They then come from a DequantizeLinear already."""


def _spread(rw: Rewriter, parameter: Value, axis: int, rank: int) -> Value:
    """A scale or zero point as a scalar, or shaped to broadcast along its axis."""
    if not parameter or parameter.rank != 1:
        return parameter
    shape = [] if parameter.shape == (1,) else [-1 if other == axis % rank else 1 for other in range(rank)]
    if parameter.const:
        return rw.constant(parameter.const.array().reshape(shape))
    return rw.op("Reshape", parameter, rw.ints(shape))


def _parameters(rw: Rewriter, quantizer: Node) -> tuple[Value, Value]:
    """The zero point and scale of a QuantizeLinear or DequantizeLinear."""
    if quantizer.attrs.get("block_size") or quantizer.inputs[1].dtype != FLOAT:
        raise NotConstant("its scales are not fp32, or are given in blocks")
    axis, rank = quantizer.attrs.get("axis", 1), quantizer.inputs[0].rank
    return _spread(rw, quantizer.input(2), axis, rank), _spread(rw, quantizer.inputs[1], axis, rank)


def _folded(rw: Rewriter, integers: Value) -> Value:
    """The integers as a constant, if they are float weights that the model quantizes itself."""
    quantizer = integers.made_by("QuantizeLinear")
    if not quantizer or not all(value.const for value in quantizer.inputs):
        return integers
    zero, scale = _parameters(rw, quantizer)
    sources = [value.const for value in (quantizer.inputs[0], scale, zero) if value.const]
    least = SHIFTS[integers.dtype] - 128

    def quantize(x: Array, scale: Array, zero: Array | int = 0) -> Array:
        return np.asarray(np.clip(np.rint(x / scale) + zero, least, least + 255))

    return rw.constant(Tensor.derived(sources[0].shape, quantize, *sources, dtype=integers.dtype))


def _dequantizer(value: Value) -> Node | None:
    """The DequantizeLinear of eight bits that makes a value, or its transpose."""
    source = transpose.inputs[0] if (transpose := value.made_by("Transpose")) else value
    node = source.made_by("DequantizeLinear")
    return node if node and node.inputs[0].dtype in EIGHT_BITS and value.dtype == FLOAT else None


def _matched(rw: Rewriter, value: Value, dequantizer: Node) -> _Quantized:
    quantized = _Quantized(_folded(rw, dequantizer.inputs[0]), *_parameters(rw, dequantizer))
    if transpose := value.made_by("Transpose"):
        return quantized.transposed(transpose.attrs.get("perm") or range(value.rank)[::-1])
    return quantized


def _signed_zero(rw: Rewriter, quantized: _Quantized) -> Value:
    """The zero point of the integers in int8, as a float. ABSENT if it is 0."""
    zero, shift = quantized.zero, SHIFTS[quantized.integers.dtype]
    if zero and not zero.const:
        return unscaled(rw, zero, shift)
    points = np.asarray((zero.const.array().astype(np.float32) if zero.const else np.float32(0)) - shift)
    return rw.constant(points) if points.any() else ABSENT


def _operand(rw: Rewriter, quantized: _Quantized) -> _Operand:
    source, perm = quantized.integers, quantized.perm
    zero, shift = _signed_zero(rw, quantized), SHIFTS[source.dtype]
    weights = source.const and stored_in_int8(source.const)
    integers = unscaled(rw, rw.constant(weights) if shift else source) if weights else unscaled(rw, source, shift)
    if not perm:
        return _Operand(integers, zero, quantized.scale, weights)

    def transposed(value: Value) -> Value:
        return rw.op("Transpose", value, perm=perm) if value and value.rank else value

    if weights:
        weights = Tensor.derived([weights.shape[axis] for axis in perm], lambda x: x.transpose(perm), weights)
    return _Operand(transposed(integers), transposed(zero), transposed(quantized.scale), weights)


def _require_uniform(operand: _Operand, axes: Sequence[int]) -> None:
    """Refuse an operand whose parameters vary along these axes, which count from the last."""
    for parameter in (operand.zero, operand.scale):
        if parameter and any(parameter.shape[axis] != 1 for axis in axes if -axis <= parameter.rank):
            raise NotConstant("a scale or zero point varies along a summed axis")


def _in_int8(rw: Rewriter, operand: _Operand) -> Value:
    """The integers as TensorRT wants them: straight from a DequantizeLinear."""
    if operand.weights:
        return operand.integers
    return unscaled(rw, rw.op("QuantizeLinear", operand.integers, rw.scalar(1, FLOAT), rw.scalar(0, INT8)))


def _sums(rw: Rewriter, operand: _Operand, axes: Sequence[int]) -> Value:
    """The integers, summed along axes that count from the last and are kept."""
    if not (weights := operand.weights):
        return rw.op("ReduceSum", operand.integers, axes=axes)
    shape = [1 if axis in axes else size for axis, size in enumerate(weights.shape, -len(weights.shape))]
    return rw.constant(Tensor.derived(shape, lambda x: x.sum(tuple(axes), np.int64), weights, dtype=FLOAT))


def _centred(rw: Rewriter, operand: _Operand) -> Value:
    return rw.op("Sub", operand.integers, operand.zero) if operand.zero else operand.integers


def _scaled(rw: Rewriter, x: Value, *factors: Value) -> Value:
    """x times the factors that are given."""
    given = [factor for factor in factors if factor]
    return rw.op("Mul", x, chained(rw, "Mul", given)) if given else x


def _matmul(rw: Rewriter, left: _Quantized, right: _Quantized) -> Value:
    a, b = _operand(rw, left), _operand(rw, right)
    if min(a.integers.rank, b.integers.rank) < 2:
        raise NotConstant("an operand is a vector")
    _require_uniform(a, [-1])
    _require_uniform(b, [-2])
    total = rw.op("MatMul", _in_int8(rw, a), _in_int8(rw, b))
    if a.zero:
        total = rw.op("Sub", total, rw.op("Mul", a.zero, _sums(rw, b, [-2])))
    if b.zero:
        total = rw.op("Sub", total, rw.op("Mul", b.zero, rw.op("ReduceSum", _centred(rw, a), axes=[-1])))
    return _scaled(rw, total, a.scale, b.scale)


def _by_channel(rw: Rewriter, value: Value, rank: int) -> Value:
    """What has one element for each filter, shaped to broadcast over a convolution's result."""
    return rw.op("Reshape", value, rw.ints([-1] + [1] * (rank - 2))) if value and value.rank else value


def _padded(rw: Rewriter, x: _Operand, pads: Sequence[int] | None) -> _Operand:
    """x with its zero point around it, where the kernel would put the integer 0."""
    if pads is None:
        raise NotConstant("its padding depends on the size")
    if not any(pads):
        return x
    before, after = pads[: len(pads) // 2], pads[len(pads) // 2 :]
    fill = x.zero if x.zero.rank == 0 else rw.op("Reshape", x.zero, rw.ints([]))
    return x._replace(integers=rw.op("Pad", x.integers, pads=[0, 0, *before, 0, 0, *after], value=fill), weights=None)


def _window_sums(rw: Rewriter, x: Value, filters: Sequence[int], window: dict[str, object], groups: int) -> Value:
    """For each filter of this shape, the sum of the elements of x that it meets."""
    sums = rw.op("Conv", x, rw.op("Expand", rw.scalar(1, FLOAT), rw.ints([groups, *filters[1:]])), **window)
    if groups in (1, filters[0]):
        return sums
    return rw.op("Gather", sums, rw.constant(np.arange(groups).repeat(filters[0] // groups)), axis=1)


def _conv(rw: Rewriter, node: Node, left: _Quantized, right: _Quantized) -> Value:
    x, w = _operand(rw, left), _operand(rw, right)
    rank, geometry, window = w.integers.rank, conv_geometry(node), dict(node.attrs)
    summed = range(1 - rank, 0)
    _require_uniform(x, range(-rank, 0))
    _require_uniform(w, summed)
    if x.zero:
        x = _padded(rw, x, geometry.pads)
        window |= {"pads": None, "auto_pad": None}
    total = rw.op("Conv", _in_int8(rw, x), _in_int8(rw, w), **window)
    if x.zero:
        total = rw.op("Sub", total, rw.op("Mul", x.zero, _by_channel(rw, _sums(rw, w, summed), rank)))
    if w.zero:
        sums = _window_sums(rw, _centred(rw, x), numbers(w.integers.shape), window, geometry.group)
        total = rw.op("Sub", total, rw.op("Mul", _by_channel(rw, w.zero, rank), sums))
    return _scaled(rw, total, x.scale, _by_channel(rw, w.scale, rank))


def _gemm(rw: Rewriter, node: Node, left: _Quantized, right: _Quantized) -> Value:
    attrs = node.attrs
    left = left.transposed([1, 0]) if attrs.get("transA") else left
    right = right.transposed([1, 0]) if attrs.get("transB") else right
    product = rw.op("Mul", _matmul(rw, left, right), rw.scalar(attrs.get("alpha", 1), FLOAT))
    if not (bias := node.input(2)) or attrs.get("beta") == 0:
        return product
    return rw.op("Add", product, rw.op("Mul", bias, rw.scalar(attrs.get("beta", 1), FLOAT)))


@rule("Conv", "Gemm", "MatMul")
def dequantized_product(node: Node, rw: Rewriter) -> Rewrite:
    """f(DQ(a), DQ(b)) -> f of symmetric int8, less what the zero points add, when a or b is not of that kind."""
    first, second = map(_dequantizer, node.inputs[:2])
    if not first or not second or not rw.has("Round"):
        return Refusal("an operand is not quantized, or the opset has no Round")
    if is_native(first) and is_native(second):
        return Refusal("TensorRT has its form")
    left, right = _matched(rw, node.inputs[0], first), _matched(rw, node.inputs[1], second)
    if node.op == "MatMul":
        return _matmul(rw, left, right)
    if node.op == "Gemm":
        return _gemm(rw, node, left, right)
    product = _conv(rw, node, left, right)
    return rw.op("Add", product, _by_channel(rw, bias, product.rank)) if (bias := node.input(2)) else product


@legalizer("ConvInteger", "MatMulInteger")
def integer_product(node: Node, rw: Rewriter) -> Rewrite:
    """The integer product of a − a0 and b − b0 -> that of symmetric int8, less what the zero points add."""
    (a, b), is_conv = node.inputs[:2], node.op == "ConvInteger"
    if not rw.has("Round"):
        return Refusal("the opset has no Round")
    left = _Quantized(a, _spread(rw, node.input(2), 1 if is_conv else -2, a.rank))
    right = _Quantized(_folded(rw, b), _spread(rw, node.input(3), 0 if is_conv else -1, b.rank))
    return as_integers(rw, node, _conv(rw, node, left, right) if is_conv else _matmul(rw, left, right))
