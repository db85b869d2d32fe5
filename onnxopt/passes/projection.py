"""One view of MatMul, Gemm and Conv with constant weights: a linear map along the channel axis, and a bias."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter

import numpy as np
from onnx import TensorProto

from onnxopt.analysis.numerics import Unsafe, has_fp32_range, is_moderate, is_representable, peak
from onnxopt.analysis.patterns import is_plain_product
from onnxopt.graph import ABSENT, Array, Node, Tensor, Value
from onnxopt.graph.types import FLOATS
from onnxopt.ops import conv_geometry
from onnxopt.ops.axes.contracting import is_pointwise_conv
from onnxopt.passes.rules import Rewriter
from onnxopt.passes.shuffles.chains import reshaped
from onnxopt.symbolic import product

PROJECTIONS = ("MatMul", "Gemm", "Conv", "ConvTranspose")
_ALWAYS_CHECKED = 1 << 12  # elements; larger fp32 weights stay unread unless a gain is out of the ordinary
_ORDINARY_GAIN = 2.0**16


@dataclass(frozen=True)
class Projection:
    node: Node
    weight: Tensor
    """As the operator stores it. `matrices` and `derive` hide that order."""
    bias: Tensor | None
    output: Value
    """After the Add of the bias, where a MatMul has one."""

    @staticmethod
    def of(node: Node | None, stored: Callable[[Value], Tensor | None] = attrgetter("const")) -> Projection | None:
        """`stored` finds the constant behind the weight or the bias."""
        if node is None or node.op not in PROJECTIONS or node.output.dtype not in FLOATS - {TensorProto.BFLOAT16}:
            return None
        weight, bias, attrs = stored(node.inputs[1]), node.input(2), node.attrs
        if not weight or not weight.size or node.output.type.shape is None or node.inputs[0].const:
            return None
        if node.op == "MatMul":
            if len(weight.shape) != 2:
                return None
            add = node.output.sole_consumer
            addend = add.inputs[add.inputs[0] is node.output] if add and add.op == "Add" else None
            if add and addend and _is_bias(stored(addend), node.output) and add.graph is node.graph:
                return Projection(node, weight, stored(addend), add.output)
        if node.op == "ConvTranspose" and attrs.get("group", 1) > 1:
            return None
        if node.op == "Gemm" and not (is_plain_product(node) and (not bias or _is_bias(stored(bias), node.output))):
            return None
        return None if bias and not stored(bias) else Projection(node, weight, stored(bias), node.output)

    @staticmethod
    def ending_at(value: Value) -> Projection | None:
        node = value.producer
        if node and node.op == "Add":
            node = next((operand.producer for operand in node.inputs if operand.made_by("MatMul")), None)
        found = Projection.of(node)
        if found and found.node.output is value and found.output is not value:
            return replace(found, bias=None, output=value)
        return found if found and found.output is value else None

    @property
    def x(self) -> Value:
        return self.node.inputs[0]

    @property
    def is_conv(self) -> bool:
        return self.node.op.startswith("Conv")

    @property
    def axis(self) -> int:
        """The channel axis, of both the input and the result."""
        return 1 if self.is_conv else self.node.output.rank - 1

    @property
    def groups(self) -> int:
        return int(self.node.attrs.get("group", 1))

    @property
    def _filters_first(self) -> bool:
        return self.node.op == "Conv" or bool(self.node.attrs.get("transB"))

    @property
    def filters(self) -> int:
        return self.weight.shape[not self._filters_first]

    @property
    def channels(self) -> int:
        """Of the input, in one group."""
        return self.weight.shape[self._filters_first]

    @property
    def is_pointwise(self) -> bool:
        return not self.is_conv or is_pointwise_conv(self.node)

    @property
    def keeps_shifts(self) -> bool:
        """Whether every result reads a whole window, so that a shift of the input is a shift of the result."""
        pads = conv_geometry(self.node).pads if self.is_conv else ()
        return self.node.op != "ConvTranspose" and pads is not None and not any(pads)

    def matrices(self, weight: Array) -> Array:
        """The stored weight as [filters, channels, taps]."""
        ordered = weight if self._filters_first else weight.swapaxes(0, 1)
        return ordered.reshape(*ordered.shape[:2], -1)

    def derive(
        self, function: Callable[..., Array], *others: Tensor, filters: int = 0, channels: int = 0
    ) -> Projection:
        """The projection with the weight function(matrices, *others), which has these sizes if they differ."""
        sizes = (filters or self.filters, channels or self.channels)

        def stored(weight: Array, *arrays: Array) -> Array:
            result = function(self.matrices(weight), *arrays)
            return result if self._filters_first else result.swapaxes(0, 1)

        shape = (*(sizes if self._filters_first else sizes[::-1]), *self.weight.shape[2:])
        return replace(self, weight=Tensor.derived(shape, stored, self.weight, *others))

    def recomputed(
        self, function: Callable[..., Array], *others: Tensor, gain: float = 1, filters: int = 0, channels: int = 0
    ) -> Projection:
        """`derive`, for a function that does arithmetic. Raises Unsafe if the weights' type cannot hold the result.

        `gain` is about the factor by which the weights grow.
        """
        dtype, working = self.weight.dtype, np.result_type(self.weight.numpy_dtype, np.float32)
        is_ordinary = 1 / _ORDINARY_GAIN <= gain <= _ORDINARY_GAIN
        if not (has_fp32_range(dtype) and is_ordinary and self.weight.size > _ALWAYS_CHECKED):
            weight, *arrays = (tensor.array().astype(np.float64) for tensor in (self.weight, *others))
            with np.errstate(all="ignore"):
                exact = function(self.matrices(weight), *arrays)
            if not is_representable(exact, dtype, axes=(0, 1)):
                raise Unsafe("the weights would leave their type's range")

        def widened(*arrays: Array) -> Array:
            return function(*(array.astype(working, copy=False) for array in arrays))

        return self.derive(widened, *others, filters=filters, channels=channels)

    def _per_weight(self, per_channel: Array) -> Array:
        """One number for each input channel, spread to [filters, channels, 1]."""
        grouped = np.broadcast_to(per_channel, self.groups * self.channels).reshape(self.groups, self.channels, 1)
        return grouped if self.groups == 1 else grouped.repeat(self.filters // self.groups, axis=0)

    def with_bias(self, function: Callable[..., Array], *others: Tensor, filters: int = 0) -> Projection:
        """The projection with the bias function(bias, *others)."""
        bias = self.bias or Tensor.of(np.zeros(self.filters, self.weight.numpy_dtype))
        shape = (filters or self.filters,)
        derived = Tensor.derived(shape, lambda b, *rest: function(b.reshape(-1), *rest), bias, *others)
        return replace(self, bias=derived)

    def then(self, scale: Array | None, shift: Array | None) -> Projection:
        """self(x) * scale + shift, each a vector over the filters or of length 1.

        Raises Unsafe if the bias is too large to multiply out.
        """
        result = self
        if scale is not None:
            result = self.recomputed(lambda w: w * scale.astype(w.dtype).reshape(-1, 1, 1), gain=peak(scale))
            result = result.with_bias(lambda b: b * scale) if self.bias else result
        if not all(is_moderate(bias.array(), bias.dtype) for bias in (self.bias, result.bias) if bias):
            raise Unsafe("the bias is large, and would cancel only after another rounding")
        return result if shift is None else result.with_bias(lambda b: b + shift)

    def after(self, scale: Array | None, shift: Tensor | None) -> Projection:
        """self(x * scale + shift), each a vector over the input's channels or of length 1."""
        result = self
        if scale is not None:
            result = self.recomputed(lambda w: w * self._per_weight(scale.astype(w.dtype)), gain=peak(scale))
        if shift is None:
            return result

        def shifted(bias: Array, weight: Array, by: Array) -> Array:
            per_weight = np.broadcast_to(self._per_weight(by.reshape(-1)), (self.filters, self.channels, 1))
            return bias + np.einsum("fct,fcu->f", self.matrices(weight), per_weight, dtype=np.float64)  # type: ignore[no-any-return]

        return result.with_bias(shifted, self.weight, shift)

    def may_absorb(self, shift: Array) -> bool:
        """Whether a shift of the input is moderate, and so are the terms that it adds to each result."""
        if not is_moderate(shift, self.weight.dtype):
            return False
        terms = self.matrices(self.weight.array()) * self._per_weight(shift.reshape(-1).astype(np.float64))
        return is_moderate(np.sqrt(np.einsum("fct,fct->f", terms, terms)), self.weight.dtype)

    def filters_in(self, start: int, stop: int) -> Projection:
        part = self.derive(lambda w: w[start:stop], filters=stop - start)
        return part.with_bias(lambda b: b[start:stop], filters=stop - start) if self.bias else part

    @staticmethod
    def joined(parts: Sequence[Projection]) -> Projection:
        """One projection whose filters are those of all the parts."""
        first, *rest = parts
        filters = sum(part.filters for part in parts)

        def stacked(own: Array, *weights: Array) -> Array:
            return np.concatenate([own, *(part.matrices(w) for part, w in zip(rest, weights, strict=True))])

        whole = first.derive(stacked, *(part.weight for part in rest), filters=filters)
        if not any(part.bias for part in parts):
            return whole
        biases = [part.bias or Tensor.of(np.zeros(part.filters, part.weight.numpy_dtype)) for part in parts]
        return replace(whole, bias=Tensor.derived((filters,), lambda *b: np.concatenate(b, axis=None), *biases))

    def build(self, rw: Rewriter, x: Value | None = None) -> Value:
        """Apply it to x, by default its own input. A MatMul of rank 2 with a bias becomes a Gemm."""
        node, x = self.node, x or self.x
        if self.bias and not has_fp32_range(self.bias.dtype) and not np.isfinite(self.bias.array()).all():
            raise Unsafe("the bias would leave its type's range")
        weight = node.inputs[1] if self.weight is node.inputs[1].const else rw.constant(self.weight)
        bias = self._bias_value(rw)
        if self.is_conv:
            return rw.op(node.op, x, weight, bias, **node.attrs)
        if self._filters_first or (x.rank == 2 and bias):
            rows = reshaped(rw, x, product(x.shape[:-1]), x.shape[-1])
            bias = bias or (rw.scalar(0, x.dtype) if rw.opset < 11 else bias)
            y = rw.op("Gemm", rows, weight, bias, transB=int(self._filters_first) or None)
            return reshaped(rw, y, *x.shape[:-1], self.filters)
        y = rw.op("MatMul", x, weight)
        return rw.op("Add", y, bias) if bias else y

    def _bias_value(self, rw: Rewriter) -> Value:
        if not self.bias:
            return ABSENT
        known = (value for value in (self.output.producer or self.node).inputs if value.const is self.bias)
        return reshaped(rw, next(known, None) or rw.constant(self.bias), self.filters)


def _is_bias(tensor: Tensor | None, product: Value) -> bool:
    if tensor is None:
        return False
    return tensor.shape[-1:] == product.shape[-1:] == (tensor.size,) and len(tensor.shape) <= product.rank
