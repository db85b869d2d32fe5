"""Quantized activations as uint8, which is the only type that x86's integer kernels take.

ONNX Runtime converts an int8 activation itself, but only one that has a single reader. So in a residual network every
convolution beside a skip connection misses its integer kernel, and runs in floats.

Without VNNI, the kernel for uint8 activations and int8 weights adds two products in 16 bits, and can saturate. The one
for two unsigned operands is slower, and sums in 32 bits. So each product that the change may send to an integer kernel
must have a right operand that is known to be small enough, or that becomes unsigned too. The exception is a
model that saturates without VNNI as it is, and that is being optimized on a processor with VNNI.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator

import numpy as np
from onnx import TensorProto

from onnxopt.analysis import walks
from onnxopt.graph import Array, Node, NotConstant, Tensor, Value
from onnxopt.ops import QUANTIZERS, axis_of, operator
from onnxopt.passes.rules import Refusal, Rewrite, Rewriter, rule

_OFFSET = 128
_REACH = 32  # values searched to find that one is constant
_PRODUCTS = ("Conv", "MatMul", "Gemm")
_CROSSED = ("Cast", "Clip", "Dropout", "MaxPool", "Pad", "Relu", "Resize")
"""With the moves, what the runtime may remove, or carry a quantizer across."""
_FOLDED = ("Add", "BatchNormalization", "Div", "Mul")
"""What it may fold into a product, if the other operands are constant."""
_SATURATES = (
    "This model's int8 weights can saturate on a processor without VNNI, and more of them will once it is optimized. "
    "To run it on one, add --processor avx2."
)


@rule("QuantizeLinear")
def as_unsigned(node: Node, rw: Rewriter) -> Rewrite:
    """dequantize(quantize(x, s, z), t, z') -> the same in uint8, with z + 128 and z' + 128."""
    quantized = node.output
    if not rw.target.processor.block:
        return Refusal("only x86 lacks kernels for int8 activations")
    if quantized.dtype != TensorProto.INT8 or _is_fixed(node.inputs[0]) or node.inputs[1].shape not in ((), (1,)):
        return Refusal("it makes no int8 activation with one scale")
    if not _is_only_dequantized(quantized):
        return Refusal("the integers themselves are read")
    if _runs_unsigned(quantized):
        return Refusal("the runtime converts an activation with one reader itself")
    if any(map(_has_steps_by_row, _products_beside(node))):
        return Refusal("the integer kernel would take the scales of the weights' rows for those of their columns")
    signed = [quantized]
    for codes in signed:
        for operand in _unsafe_operands(codes):
            if not rw.target.processor.saturates and _needs_vnni_already(rw):
                rw.warn(_SATURATES)
            elif not _can_be_unsigned(operand, node):
                return Refusal("a product beside it could saturate, and its weights cannot be made unsigned")
            elif operand not in signed:
                signed.append(operand)
    replacements: dict[Value, Value] = {}
    for codes in signed:
        unsigned = _unsigned(rw, codes)
        pairs = [pair for pair in codes.consumers if pair.op == "DequantizeLinear" and pair.graph is node.graph]
        replacements |= {pair.output: _dequantized(rw, pair, unsigned) for pair in pairs if pair.inputs[0] is codes}
    return replacements


def _needs_vnni_already(rw: Rewriter) -> bool:
    """Whether the runtime runs some product of the model, as it came, with a kernel that can saturate."""
    known = rw.memo(_Saturation)
    if known.is_possible is None:
        known.is_possible = any(map(_may_saturate_as_it_is, rw.model.graph.walk()))
    return known.is_possible


class _Saturation:
    is_possible: bool | None = None


def _may_saturate_as_it_is(product: Node) -> bool:
    if product.op not in _PRODUCTS:
        return False
    data, weights = (value.made_by("DequantizeLinear") for value in product.inputs[:2])
    after = product.output.sole_consumer
    if not (data and weights and after and after.op == "QuantizeLinear" and weights.inputs[0].const):
        return False
    if not (_runs_unsigned(data.inputs[0]) and _runs_unsigned(after.output)):
        return False
    return weights.inputs[0].dtype == TensorProto.INT8 and _can_saturate(weights, product)


def _runs_unsigned(codes: Value) -> bool:
    return codes.dtype == TensorProto.UINT8 or _reader_count(codes) < 2


def _reader_count(codes: Value) -> int:
    return sum(len(pair.output.uses) for pair in codes.consumers if pair.outputs)


def _is_only_dequantized(codes: Value) -> bool:
    return all(reader.op == "DequantizeLinear" and not slot for reader, slot in codes.uses)


def _can_be_unsigned(operand: Value, root: Node) -> bool:
    if operand.dtype != TensorProto.INT8 or any(reader.graph is not root.graph for reader in operand.consumers):
        return False
    return bool(operand.const or operand.made_by("QuantizeLinear"))


def _unsigned(rw: Rewriter, codes: Value) -> Value:
    if quantize := codes.made_by("QuantizeLinear"):
        return rw.like(quantize, *quantize.inputs[:2], _zero_point(rw, quantize), output_dtype=None).output
    return _raised(rw, codes)


def _dequantized(rw: Rewriter, node: Node, unsigned: Value) -> Value:
    return rw.like(node, unsigned, node.inputs[1], _zero_point(rw, node)).output


def _zero_point(rw: Rewriter, node: Node) -> Value:
    if node.input(2):
        return _raised(rw, node.inputs[2])
    if not (scale := node.inputs[1].const):
        raise NotConstant("its scale is only known at run time")
    return rw.constant(np.full(scale.shape, _OFFSET, np.uint8))


def _raised(rw: Rewriter, signed: Value) -> Value:
    if not (tensor := signed.const):
        raise NotConstant("its zero point is only known at run time")
    unsigned = Tensor.derived(tensor.shape, lambda x: x.astype(np.int16) + _OFFSET, tensor, dtype=TensorProto.UINT8)
    return rw.constant(unsigned)


def _is_fixed(value: Value) -> bool:
    """Whether it is computed from constants alone, so that the runtime can fold it."""
    sources = list(itertools.islice(walks.reachable([value], walks.operands), _REACH + 1))
    return len(sources) <= _REACH and all(v.const or (v.producer and not v.producer.subgraphs) for v in sources)


def _is_crossed(node: Node) -> bool:
    if node.op in _FOLDED:
        return sum(not _is_fixed(value) for value in node.inputs) <= 1
    return node.op in _CROSSED or operator(node).only_moves


def _makers(node: Node) -> Iterable[Node | None]:
    return (value.producer for value in node.inputs if value.dtype not in (TensorProto.INT32, TensorProto.INT64))


def _beyond(start: Iterable[Node | None], step: Callable[[Node], Iterable[Node | None]], *also: str) -> list[Node]:
    """The first nodes in one direction that the runtime moves no quantizer across, and that are not among `also`."""

    def is_passed(node: Node) -> bool:
        return node.op in also or _is_crossed(node)

    reached = walks.reachable(start, lambda node: step(node) if is_passed(node) else ())
    return [node for node in reached if not is_passed(node)]


def _products_beside(quantize: Node) -> list[Node]:
    """Those that make or read a quantized activation."""
    nodes = (*_beyond([quantize], _makers, *QUANTIZERS), *_beyond([quantize], walks.readers, *QUANTIZERS))
    return [node for node in nodes if node.op in _PRODUCTS]


def _has_steps_by_row(product: Node) -> bool:
    dequantize = product.inputs[1].made_by("DequantizeLinear") if product.op == "MatMul" else None
    if not dequantize or dequantize.inputs[1].shape in ((), (1,)):
        return False
    return axis_of(dequantize, default=1) != dequantize.output.rank - 1


def _unsafe_operands(codes: Value) -> Iterator[Value]:
    """The right operands that could saturate, in the products beside a quantized activation.

    They are the integers where there are any. The runtime itself rounds float weights between two quantizers to int8.
    """
    if not (quantize := codes.producer) or _is_fixed(codes):
        return
    for product in _products_beside(quantize):
        weights = product.inputs[1]
        sources = [node for node in _beyond([weights.producer], _makers) if node.op == "DequantizeLinear"]
        for dequantize in sources:
            if dequantize.inputs[0].dtype == TensorProto.INT8 and _can_saturate(dequantize, product):
                yield dequantize.inputs[0]
        if not sources and _is_fixed(weights) and _is_between_quantizers(product):
            yield weights


def _is_between_quantizers(product: Node) -> bool:
    sides = _beyond([product.inputs[0].producer], _makers), _beyond(walks.readers(product), walks.readers)
    return all(any(node.op in QUANTIZERS for node in side) for side in sides)


def _can_saturate(dequantize: Node, product: Node) -> bool:
    """Whether two neighbouring weights, times activations of up to 255, can exceed 16 bits. Unknown ones can."""
    if (codes := _codes(dequantize.inputs[0])) is None:
        return True
    if product.inputs[1] is not dequantize.output:  # any two may have become neighbours
        return 2 * int(abs(codes).max(initial=0)) > _OFFSET
    if product.op == "Conv":  # a filter is summed channels-last
        rows = np.moveaxis(codes, 1, -1).reshape(len(codes), -1)
    else:
        rows = codes if codes.ndim < 2 or product.attrs.get("transB") else codes.swapaxes(-1, -2)
    return int(abs(rows[..., 1:] + rows[..., :-1]).max(initial=0)) > _OFFSET


def _codes(value: Value) -> Array | None:
    """Integers that are stored, or that are rounded from stored floats with a step for all or along an axis."""
    if value.const:
        return value.const.array().astype(np.int16)
    quantize = value.made_by("QuantizeLinear")
    tensors = [each.const for each in quantize.inputs if each] if quantize else []
    arrays = [tensor.array().astype(np.float32) for tensor in tensors if tensor]
    if not quantize or len(arrays) < len(tensors) or quantize.attrs.get("block_size"):
        return None
    floats, step, *zero = arrays
    shape = [1] * floats.ndim
    if step.size > 1:
        shape[quantize.attrs.get("axis", 1)] = -1
    with np.errstate(all="ignore"):
        rounded = np.rint(floats / step.reshape(shape)) + sum(each.reshape(shape) for each in zero)
    return np.asarray(np.nan_to_num(rounded, nan=-_OFFSET).clip(-_OFFSET, _OFFSET - 1), np.int16)
