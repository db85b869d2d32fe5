"""Recognizes GELU, SiLU and HardSwish. Each is x times a gate, and stays one node until it is lowered."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np
from onnx import TensorProto

from onnxopt.analysis.numerics import has_fp32_range, is_representable
from onnxopt.graph import Builder, Node, Value, parameter
from onnxopt.passes.recognition.polynomials import ARITHMETIC, Polynomial, expand, expand_operand, matches, variables
from onnxopt.passes.rules import Refusal, Rewrite, Rewriter, regrouping, rule

COMPOSITE = "onnxopt::Activation"
_CUBIC, _SLOPE = 0.044715, math.sqrt(2 / math.pi)
_LONGEST_TAIL = 5


def _gate(node: Node, x: Value, argument: Polynomial) -> tuple[str, float, Polynomial] | None:
    """If a node is the gate of an activation: its name, its parameter, and its result as a polynomial in x and gate."""
    gate, dtype = node.output, x.dtype
    halves: Polynomial = {(x,): 0.5, (x, gate): 0.5}
    match node.op:
        case "Erf" if matches(argument, {(x,): math.sqrt(0.5)}, dtype):
            return "gelu", 1, halves
        case "Tanh" if matches(argument, {(x,): _SLOPE, (x, x, x): _SLOPE * _CUBIC}, dtype):
            return "gelu_tanh", 1, halves
        case "Sigmoid" if list(argument) == [(x,)] and is_representable(np.array(argument[x,]), dtype):
            return "silu", argument[x,], {(x, gate): 1}
        case "HardSigmoid" | "Clip":
            low, high = parameter(node, "min", 0.0), parameter(node, "max", 1.0 if node.op != "Clip" else math.inf)
            alpha, beta = (1, 0) if node.op == "Clip" else (node.attrs.get("alpha", 0.2), node.attrs.get("beta", 0.5))
            if low != 0 or not 0 < high < math.inf or (node.op == "Clip" and parameter(node, "min") is None):
                return None
            line = {key: k * alpha / high for key, k in argument.items()}
            line[()] = line.get((), 0) + beta / high
            if matches(line, {(x,): 1 / 6, (): 0.5}, dtype):
                return "hardswish", 1, {(x, gate): 1 / high}
    return None


def _tail(value: Value) -> Iterator[Value]:
    for _ in range(_LONGEST_TAIL):
        if not (reader := value.sole_consumer) or reader.op not in ARITHMETIC:
            return
        yield (value := reader.output)


@rule("Erf", "Tanh", "Sigmoid", "HardSigmoid", "Clip")
@regrouping
def recognize(node: Node, rw: Rewriter) -> Rewrite:
    """Any arithmetic that multiplies out to an activation of one value -> that activation."""
    argument = expand_operand(node.inputs[0])
    if len(found := variables(argument)) != 1 or node.output.dtype not in (TensorProto.FLOAT, TensorProto.FLOAT16):
        return Refusal("its argument is no function of one float value")
    if found[0].type.shape == ():
        return Refusal("ONNX Runtime's fused activations fail on a scalar")
    if gate := _gate(node, x := found[0], argument):
        function, alpha, wanted = gate
        for result in _tail(node.output):
            if result.type.shape == x.type.shape is not None and matches(expand(result), wanted, x.dtype):
                is_standard = function != "silu" and rw.has("HardSwish" if function == "hardswish" else "Gelu")
                if is_standard:
                    return {result: build(rw, x, function, alpha)}
                return {result: rw.op(COMPOSITE, x, function=function, alpha=float(alpha))}
    return Refusal("it gates nothing known")


def build(b: Builder, x: Value, function: str, alpha: float) -> Value:
    """Build an activation as the opset's operator, or else from its parts in the order that ONNX Runtime fuses."""

    def times(value: Value, number: float) -> Value:
        return value if number == 1 else b.op("Mul", value, b.scalar(number, x.dtype))

    if function == "silu":
        return b.op("Mul", x, b.op("Sigmoid", times(x, alpha)))
    if function == "hardswish":
        return b.op("HardSwish", x) if b.has("HardSwish") else b.op("Mul", x, b.op("HardSigmoid", x, alpha=1 / 6))
    if b.has("Gelu"):
        return b.op("Gelu", x, approximate="tanh" if function == "gelu_tanh" else None)
    one = b.scalar(1, x.dtype)
    if function == "gelu":
        gate = b.op("Erf", b.op("Div", x, b.scalar(math.sqrt(2), x.dtype)))
        if has_fp32_range(x.dtype):
            return times(b.op("Mul", x, b.op("Add", gate, one)), 0.5)
        return b.op("Mul", times(x, 0.5), b.op("Add", gate, one))  # 2 x could overflow
    gate = b.op("Tanh", times(b.op("Add", x, times(b.op("Pow", x, b.scalar(3, x.dtype)), _CUBIC)), _SLOPE))
    return b.op("Mul", times(x, 0.5), b.op("Add", gate, one))


@rule(COMPOSITE)
def lower(node: Node, rw: Rewriter) -> Rewrite:
    """The composite -> standard operators."""
    return build(rw, node.inputs[0], **node.attrs)
