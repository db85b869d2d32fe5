"""Convolutions whose channels do not fill the blocks that the fast kernels work on."""

from __future__ import annotations

import functools

import numpy as np
from onnx import TensorProto

from onnxopt.analysis.numerics import may_spread_nan
from onnxopt.graph import Array, Node, Tensor, Value
from onnxopt.layout import Shuffle
from onnxopt.ops import conv_geometry
from onnxopt.ops.parameters import numbers
from onnxopt.passes.rules import Refusal, Rewrite, Rewriter, rule
from onnxopt.passes.shuffles.chains import shuffled

_ALIGNMENT = 4  # channels, without which the runtime has no blocked kernel
_FINITE_AT_ZERO = {
    "Relu", "LeakyRelu", "Clip", "Sigmoid", "Tanh", "HardSigmoid", "HardSwish", "Gelu", "onnxopt::Activation",
    "MaxPool", "AveragePool",
}  # fmt: skip
_LONGEST_CHAIN = 8


def _is_plain_conv(node: Node) -> bool:
    is_planar = node.op == "Conv" and node.output.rank == 4 and node.output.dtype == TensorProto.FLOAT
    return is_planar and all(value.const for value in node.inputs[1:] if value)


def _is_dense(node: Node) -> bool:
    return _is_plain_conv(node) and conv_geometry(node).group == 1


def _is_by_channel(node: Node) -> bool:
    if _is_plain_conv(node):
        return node.inputs[1].shape[:2] == (conv_geometry(node).group, 1)
    return node.op in _FINITE_AT_ZERO and len(node.outputs) == 1


def _with_zeros(rw: Rewriter, weight: Value, axis: int, count: int) -> Value:
    if not (tensor := weight.const):
        return weight
    padding = [(0, count if at == axis else 0) for at in range(weight.rank)]
    shape = [size + after for size, (_, after) in zip(tensor.shape, padding, strict=True)]
    return rw.constant(Tensor.derived(shape, functools.partial(np.pad, pad_width=padding), tensor))


@rule("Conv", growth=0.5)
def pad_channels(node: Node, rw: Rewriter) -> Rewrite:
    """conv(f(conv(x, V)), W) -> the same with filters of zeros in V, and weights of zero for them in W.

    f works on each channel by itself, as activations, pooling and depthwise convolutions do.
    """
    block = rw.target.processor.block
    if not block or not _is_dense(node):
        return Refusal("it is no dense convolution on a processor with blocked kernels")
    (filters,) = numbers(node.output.shape[1:2])
    if not filters % _ALIGNMENT:
        return Refusal("its readers have blocked kernels already")
    chain, extra = [node], -filters % block
    while (reader := chain[-1].output.sole_consumer) and len(chain) < _LONGEST_CHAIN and _is_by_channel(reader):
        chain.append(reader)
    readers = chain[-1].output.consumers
    if not readers or not all(map(_is_dense, readers)):
        return Refusal("its channels do not end in dense convolutions")
    if may_spread_nan(node.inputs[0], 1):
        return Refusal("its input may be infinite, which the filters of zeros would turn into NaN")
    y = node.inputs[0]
    for link in chain:
        if link.op == "Conv":
            weights = [_with_zeros(rw, value, 0, extra) for value in link.inputs[1:]]
            y = rw.like(link, y, *weights, group=1 if link is node else filters + extra).output
        else:
            y = rw.like(link, y).output
    return {reader.output: rw.like(reader, y, _with_zeros(rw, reader.inputs[1], 1, extra)).output for reader in readers}


def _shifted(weights: Array, count: int) -> Array:
    """Each filter `count` times, moved one more column to the right each time."""
    return np.stack([np.pad(weights, [(0, 0)] * 3 + [(at, count - 1 - at)]) for at in range(count)], 1)


@rule("Conv", enables=("shuffles",), growth=32)
def interleave_columns(node: Node, rw: Rewriter) -> Rewrite:
    """A Conv with few filters -> one with the stride k and k times the filters, which give k neighbouring columns.

    A kernel computes a whole block of filters, however few are wanted. The last layer of a network that makes an image
    has three, and of one that makes sound a single one.
    """
    block = rw.target.processor.block
    if not block or not _is_dense(node):
        return Refusal("it is no dense convolution on a processor with blocked kernels")
    x, weight, bias, geometry = node.inputs[0], node.inputs[1].const, node.input(2).const, conv_geometry(node)
    assert weight
    (batch, _, height, width), (filters, channels, rows, columns) = node.output.shape, weight.shape
    counts = [k for k in range(block // max(filters, 1), 1, -1) if width // k * k == width]
    if not counts or geometry.pads is None or (geometry.strides[1], geometry.dilations[1]) != (1, 1):
        return Refusal("its filters fill half a block, or its columns do not divide evenly")
    if not (count := next((k for k in counts if not may_spread_nan(x, k - 1)), 0)):
        return Refusal("its input may be NaN or infinite, and would meet the zeros that fill up the taps")
    shape = (filters * count, channels, rows, columns + count - 1)
    operands = [Tensor.derived(shape, functools.partial(_shifted, count=count), weight)]
    if bias:
        operands.append(Tensor.derived(shape[:1], functools.partial(np.repeat, repeats=count), bias))
    strides = (geometry.strides[0], count)
    y = rw.op("Conv", x, *map(rw.constant, operands), strides=strides, dilations=geometry.dilations, pads=geometry.pads)
    interleaved = Shuffle.transpose((batch, filters, count, height, width // count), (0, 1, 3, 4, 2))
    return shuffled(rw, y, Shuffle(y.shape, interleaved.steps, node.output.shape))
