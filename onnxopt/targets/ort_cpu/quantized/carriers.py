"""The operators between convolutions that ONNX Runtime can run on eight bits, so that no conversion is needed there."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from onnxopt.graph import Node, NotConstant, Value, parameter
from onnxopt.precision.quantization.convolutions import Range
from onnxopt.precision.quantization.forms import Writer

KEEPS_CODES = ("MaxPool", "Resize")
"""Their result has their operand's range."""
KEEPS_SCALES = (*KEEPS_CODES, "Add", "GlobalAveragePool", "LeakyRelu")
"""They commute with a positive scale for each channel."""
_ANY_ARITY = ("Add", "Mul", "Concat")
_UNARY = ("Sigmoid", "HardSigmoid", "HardSwish", "GlobalAveragePool", "LeakyRelu")


class Coded(NamedTuple):
    codes: Value
    range: Range


def operands_of(node: Node) -> list[Value]:
    """The activations of a node that can run on eight bits. Empty for any other node."""
    if len(node.outputs) != 1 or node.output.dtype != TensorProto.FLOAT or node.output.type.shape is None:
        return []
    if node.op in _ANY_ARITY:
        rank = node.output.rank
        keeps_channels = node.op == "Concat" or len({(value.type.shape or ())[1:2] for value in node.inputs}) == 1
        are_activations = all(not value.const and len(value.type.shape or ()) == rank for value in node.inputs)
        return list(node.inputs) if keeps_channels and are_activations else []
    if node.op == "Resize":
        is_nearest = node.attrs.get("mode", "nearest") == "nearest"
        is_cropped = node.attrs.get("coordinate_transformation_mode") == "tf_crop_and_resize"
        keeps_channels = (node.inputs[0].type.shape or ())[1:2] == node.output.shape[1:2]
        return node.inputs[:1] if is_nearest and keeps_channels and not is_cropped else []
    pools_bytes = node.op == "MaxPool" and node.graph.opset >= 12
    return node.inputs[:1] if node.op in _UNARY or pools_bytes else []


def clamp_after(value: Value) -> Node | None:
    """A Relu or Clip that a range can stand in for, since codes saturate too."""
    node = value.sole_consumer
    if not node or node.op not in ("Relu", "Clip") or node.graph is not (value.producer or node).graph:
        return None
    try:
        return node if parameter(node, "min", 0 if node.op == "Relu" else None) == 0 else None
    except NotConstant:
        return None


def shut_below(value: Value) -> float | None:
    """For a value that only gates itself, as x in x × sigmoid(x): the number below which the result is about 0."""
    gates = [node for node in value.consumers if node.op != "Mul"]
    if len(gates) != 1 or any(gates[0].output not in node.inputs for node in value.consumers if node.op == "Mul"):
        return None
    slope, offset = gates[0].attrs.get("alpha", 0.2), gates[0].attrs.get("beta", 0.5)
    return {"HardSwish": -3, "Sigmoid": -7, "HardSigmoid": -offset / slope if slope > 0 else None}.get(gates[0].op)


def parameters(writer: Writer, of: Range, factor: float = 1) -> tuple[Value, Value]:
    return writer.floats(of.step * factor), writer.constant(np.array(of.zero, np.uint8))


def write(writer: Writer, node: Node, operands: Sequence[Coded], result: Range) -> Value:
    """The codes of a node's result."""
    given = [part for operand in operands for part in (operand.codes, *parameters(writer, operand.range))]
    wanted = parameters(writer, result)
    if node.op in KEEPS_CODES:
        return writer.like(node, operands[0].codes).output
    if node.op == "Concat":
        return writer.contrib("QLinearConcat", *wanted, *given, axis=node.attrs["axis"])
    if node.op == "HardSigmoid":
        return _gate(writer, operands[0], node.attrs.get("alpha", 0.2), node.attrs.get("beta", 0.5), result)
    if node.op == "HardSwish":
        unit = Range(1 / 255, 0, result.scale)
        gate = _gate(writer, operands[0], 1 / 6, 0.5, unit)
        return writer.contrib("QLinearMul", *given, gate, *parameters(writer, unit), *wanted)
    return writer.contrib(f"QLinear{node.op}", *given, *wanted, **node.attrs)


def _gate(writer: Writer, x: Coded, slope: float, offset: float, result: Range) -> Value:
    """clip(slope × x + offset, 0, 1), as a sum whose range does the clipping."""
    one, zero = (writer.constant(np.array(code, np.uint8)) for code in (1, 0))
    line = (x.codes, *parameters(writer, x.range, slope), one, writer.floats(offset), zero)
    return writer.contrib("QLinearAdd", *line, *parameters(writer, result))
