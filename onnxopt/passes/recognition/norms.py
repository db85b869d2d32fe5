"""Recognizes LayerNorm, RMSNorm and Softmax, and decomposes a normalization again if the opset has no operator."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from onnxopt.analysis.patterns import Scaling, both_orders, is_skip_connection, scalar
from onnxopt.graph import Node, Value, numpy_dtype
from onnxopt.ops import reduced_axes
from onnxopt.ops.crossing import chain
from onnxopt.ops.normalization import COMPOSITE, NORMALIZATIONS, Normalization
from onnxopt.ops.parameters import numbers
from onnxopt.passes.recognition.polynomials import is_close
from onnxopt.passes.rules import Refusal, Rewrite, Rewriter, regrouping, rule
from onnxopt.passes.target_info import Narrowings
from onnxopt.symbolic import product


class _Statistic(NamedTuple):
    of: Value
    axes: tuple[int, ...]

    def broadcasts_back(self, value: Value, leading_ones: int = 0) -> bool:
        kept = tuple(1 if axis in self.axes else dim for axis, dim in enumerate(self.of.shape))
        return value.shape == (1,) * leading_ones + kept


def _unshaped(value: Value) -> Value:
    base, shuffle = chain(value)
    return value if shuffle.steps else base


def _with_scalar(value: Value, op: str) -> tuple[Value, float] | None:
    """(x, c) if the value is op(x, c), up to reshapes. Add and Max may have c first."""
    node = _unshaped(value).made_by(op)
    if node and len(node.inputs) == 2:
        for x, constant in both_orders(node)[: 1 if op == "Pow" else 2]:
            if (number := scalar(constant)) is not None:
                return x, number
    return None


def _reduction(value: Value, op: str) -> _Statistic | None:
    node = _unshaped(value).made_by(op)
    return _Statistic(node.inputs[0], axes) if node and (axes := reduced_axes(node)) else None


def _mean(value: Value) -> _Statistic | None:
    if (node := value.made_by("MatMul")) and (row := node.inputs[0].const) and row.shape[:-1] == (1,):
        x, weights = node.inputs[1], np.unique(row.array())
        is_uniform = len(weights) == 1 and is_close(weights[0] * row.size, 1, value.dtype)
        return _Statistic(x, (x.rank - 2,)) if is_uniform and x.rank > 1 else None
    scaling = Scaling.of(_unshaped(value).producer)
    if scaling and (total := _reduction(scaling.x, "ReduceSum")):
        count = product(total.of.shape[axis] for axis in total.axes)
        return total if isinstance(count, int) and is_close(scaling.factor * count, 1, value.dtype) else None
    return _reduction(value, "ReduceMean")


def _root_of_square(value: Value) -> Value | None:
    if (node := value.made_by("Mul")) and node.inputs[0] is node.inputs[1]:
        return node.inputs[0]
    power = value.made_by("Pow")
    return power.inputs[0] if power and scalar(power.inputs[1]) == 2 and power.inputs[0].rank == value.rank else None


def _mean_square(value: Value) -> _Statistic | None:
    mean = _mean(value)
    return mean._replace(of=root) if mean and (root := _root_of_square(mean.of)) else None


def _centering(value: Value) -> _Statistic | None:
    """The mean that was subtracted to give this value."""
    node = value.made_by("Sub")
    mean = _mean(node.inputs[1]) if node else None
    return mean if node and mean and mean.of is node.inputs[0] and mean.broadcasts_back(node.inputs[1]) else None


def _is_variance_by_moments(value: Value, mean: _Statistic) -> bool:
    """Whether the value is E[x²] - E[x]², perhaps held at 0 or above."""
    if (floored := _with_scalar(value, "Max")) and floored[1] == 0:
        value = floored[0]
    node = _unshaped(value).made_by("Sub")
    if not node or node.inputs[0].shape != node.inputs[1].shape or _mean_square(node.inputs[0]) != mean:
        return False
    return bool((root := _root_of_square(_unshaped(node.inputs[1]))) and _mean(root) == mean)


def _radicand(value: Value, *, inverse: bool) -> Value | None:
    """v, if the value is sqrt(v), or 1 / sqrt(v) if `inverse`."""
    if power := _with_scalar(value, "Pow"):
        return power[0] if power[1] == (-0.5 if inverse else 0.5) else None
    node = _unshaped(value).made_by(*(("Reciprocal", "Div") if inverse else ("Sqrt",)))
    if not node or (node.op == "Div" and scalar(node.inputs[0]) != 1):
        return None
    return _radicand(node.inputs[-1], inverse=False) if inverse else node.inputs[0]


def _is_shared(statistic: Value, *sources: Value) -> bool:
    """Whether a statistic, or a value on the way to it, has other readers. Fusing would then compute it twice."""
    while statistic not in sources and statistic.producer:
        if sum(reader.op != "Shape" for reader in statistic.consumers) > 1:
            return True
        statistic = next((value for value in statistic.producer.inputs if not value.const), sources[0])
    return False


def _normalized(rw: Rewriter, deviation: Value, divisor: Value, *, inverse: bool) -> Value | None:
    radicand = _radicand(divisor, inverse=inverse)
    if not radicand or not (smoothed := _with_scalar(radicand, "Add")):
        return None
    (variance, epsilon), mean = smoothed, _centering(deviation)
    square = _mean_square(variance)
    if mean and (square == mean._replace(of=deviation) or _is_variance_by_moments(variance, mean)):
        statistic, centered = mean, True
    elif square and square.of is deviation:
        statistic, centered = square, False
    else:
        return None
    leading_ones = max(divisor.rank - deviation.rank, 0)  # from a scalar that has more axes than the data
    if not statistic.broadcasts_back(divisor, leading_ones) or _is_shared(divisor, deviation, statistic.of):
        return None
    result = Normalization(statistic.axes, epsilon, centered).build(rw, statistic.of)
    return rw.op("Unsqueeze", result, axes=range(leading_ones)) if leading_ones else result


@rule("Div", "Mul")
@regrouping
def recognize(node: Node, rw: Rewriter) -> Rewrite:
    """(x - mean(x)) / sqrt(variance(x) + ε), or x / sqrt(mean(x²) + ε) -> one normalization."""
    if node.output.dtype != TensorProto.FLOAT or any(value.const for value in node.inputs):
        return Refusal("it is no product of two float values")
    if node.op == "Div":
        return _normalized(rw, *node.inputs, inverse=False) or Refusal("it divides by no deviation")
    for deviation, factor in both_orders(node):
        if result := _normalized(rw, deviation, factor, inverse=True):
            return result
        if (scaled := factor.made_by("Mul")) and len(factor.uses) == 1:
            for inverse, scale in both_orders(scaled):
                if scale.const and (result := _normalized(rw, deviation, inverse, inverse=True)):
                    return rw.op("Mul", result, scale)
    return Refusal("it divides by no deviation")


def _spread(rw: Rewriter, operand: Value, norm: Normalization, x: Value) -> Value:
    """Broadcast a scale or a bias to the standard operator's shape, if possible. A missing scale becomes ones."""
    shape = x.shape[norm.axes[0] :]
    if not norm.is_trailing(x.rank) or not all(isinstance(dim, int) for dim in shape) or operand.type.shape == shape:
        return operand
    if not operand:
        return rw.constant(np.ones(numbers(shape), numpy_dtype(x.dtype)))
    if not operand.const or any(dim != 1 for dim in operand.shape[: -len(shape)]):
        return operand
    array = operand.const.array()
    return rw.constant(np.broadcast_to(array.reshape(array.shape[-len(shape) :]), numbers(shape)))


@rule("Mul", "Add")
@regrouping
def absorb_affine(node: Node, rw: Rewriter) -> Rewrite:
    """norm(x) * γ + β -> norm(x, γ, β), for weights that vary only along the normalized axes."""
    for value, weight in both_orders(node):
        source = value.made_by(*NORMALIZATIONS)
        if not source or len(value.uses) > 1 or not (norm := Normalization.of(source)):
            continue
        if not weight.const and (chain(weight)[0].producer or weight.rank == value.rank):
            continue
        x, scale, bias = (source.input(slot) for slot in range(3))
        varying = {axis for axis, dim in enumerate(weight.shape, x.rank - weight.rank) if dim != 1}
        is_free = not bias and (norm.centered if node.op == "Add" else not scale)
        if is_free and varying <= set(norm.axes) and node.output.shape == x.shape:
            operands = (scale, weight) if node.op == "Add" else (weight,)
            return norm.build(rw, x, *(_spread(rw, operand, norm, x) for operand in operands))
    return Refusal("it follows no bare normalization")


@rule("Cast")
@regrouping
def absorb_casts(node: Node, rw: Rewriter) -> Rewrite:
    """half(norm(float(x))) -> norm(x), for an fp16 x, since a normalization keeps its statistics in fp32 anyway."""
    source = node.inputs[0].made_by(COMPOSITE)
    widening = source.inputs[0].made_by("Cast") if source and len(source.output.uses) == 1 else None
    if not source or not widening or any(source.inputs[1:]) or not (norm := Normalization.of(source)):
        return Refusal("it follows no bare normalization of a Cast")
    if (widening.inputs[0].dtype, node.output.dtype) != (TensorProto.FLOAT16, TensorProto.FLOAT16):
        return Refusal("the Casts are not from fp16 and back")
    if node in rw.memo(Narrowings):
        return Refusal("the target wants it in fp32")
    return norm.build(rw, widening.inputs[0])


@rule("Div")
@regrouping
def recognize_softmax(node: Node, rw: Rewriter) -> Rewrite:
    """exp(x - max(x)) / sum(exp(x - max(x))) -> softmax(x)."""
    power, total = node.inputs
    exp = power.made_by("Exp")
    shift = exp.inputs[0].made_by("Sub") if exp else None
    if not shift or not (summed := _reduction(total, "ReduceSum")) or summed.of is not power:
        return Refusal("it divides by no sum of exponentials")
    x, peak = shift.inputs
    floored = _with_scalar(peak, "Max")
    maximum = _reduction(floored[0] if floored and floored[1] == -np.inf else peak, "ReduceMax")
    if maximum != summed._replace(of=x) or not (summed.broadcasts_back(total) and summed.broadcasts_back(peak)):
        return Refusal("the exponent is not shifted by its maximum")
    if sum(reader.op != "Shape" for reader in power.consumers) > 2 or _is_shared(total, power):
        return Refusal("the exponentials or their sum have other readers")
    if len(summed.axes) > 1 or (rw.opset < 13 and summed.axes != (x.rank - 1,)):
        return Refusal("Softmax cannot work on those axes")
    return rw.op("Softmax", x, axis=summed.axes[0])


@rule(COMPOSITE)
def lower(node: Node, rw: Rewriter) -> Rewrite:
    """The composite -> the standard operator if it fits, or else the parts, in the order that runtimes recognize."""
    norm, (x, scale, bias) = Normalization.of(node), (node.input(slot) for slot in range(3))
    assert norm is not None
    is_trailing, dtype = norm.is_trailing(x.rank), x.dtype
    is_nonempty = all(rw.is_nonempty(x.shape[axis]) for axis in norm.axes)  # as the standard operators need
    if is_nonempty:
        result = norm.build(rw, x, _spread(rw, scale, norm, x), bias and _spread(rw, bias, norm, x))
        if not result.made_by(COMPOSITE):
            return result
    axes = [axis - x.rank for axis in norm.axes]
    is_narrow = dtype not in (TensorProto.FLOAT, TensorProto.DOUBLE)
    x = rw.op("Cast", x, to=TensorProto.FLOAT) if is_narrow else x

    if norm.centered:
        x = rw.op("Sub", x, rw.target.mean(rw, x, axes))
    square = rw.op("Pow", x, rw.scalar(2, x.dtype)) if is_trailing else rw.op("Mul", x, x)
    variance = rw.op("Add", rw.target.mean(rw, square, axes), rw.scalar(norm.epsilon, x.dtype))
    y = rw.op("Div", x, rw.op("Sqrt", variance))
    y = rw.op("Cast", y, to=dtype) if is_narrow else y
    for op, operand in (("Mul", node.input(1)), ("Add", bias)):
        y = rw.op(op, y, operand) if operand else y
    return y


@rule("Add")
def residual_as_sum(node: Node, rw: Rewriter) -> Rewrite:
    """norm(Add(x, y)) -> norm(Sum(x, y)), which ONNX Runtime leaves to its fast LayerNorm kernel."""
    if not is_skip_connection(node):
        return Refusal("it is no residual before a normalization")
    return rw.op("Sum", *node.inputs)
