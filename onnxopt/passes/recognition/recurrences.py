"""Unrolled LSTM and GRU cells as one recurrent operator."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from onnxopt.graph import ABSENT, Array, Node, Tensor, Value, enclosing
from onnxopt.ops.parameters import numbers
from onnxopt.passes.recognition.cells import Cell, Columns, Unrolled, ending_in, gru_cell, lstm_cell
from onnxopt.passes.rules import Refusal, Rewrite, Rewriter, regrouping, rule
from onnxopt.passes.shuffles.chains import reshaped


class _Weights(NamedTuple):
    """For each block of the operator's W, R and B, the columns that add up to it."""

    of_input: Sequence[Sequence[Columns]]
    of_state: Sequence[Sequence[Columns]]
    biases: Sequence[Sequence[Columns]]


def _weights(op: str, found: Unrolled) -> _Weights | Refusal:
    gates = found.steps[0].gates
    w = [[columns for x, columns in gate.products if x is found.inputs[0]] for gate in gates]
    r = [[columns for x, columns in gate.products if x is found.states[0]] for gate in gates]
    biases = [gate.biases for gate in gates]
    if op == "LSTM":
        return _Weights(w, r, [*biases, (), (), (), ()])
    if r[2] or w[3]:  # the candidate's part outside the reset gate, and the part within
        return Refusal("the reset gate does not part the state from the input")
    return _Weights(w[:3], [*r[:2], r[3]], [*biases[:3], (), (), biases[3]])


def _stacked(rw: Rewriter, blocks: Sequence[Sequence[Columns]], width: int, *rows: int) -> Value:
    """The constant of shape [1, blocks * width, *rows]."""
    constants = list(dict.fromkeys(columns.constant for block in blocks for columns in block))

    def build(*arrays: Array) -> Array:
        array_of = dict(zip(constants, arrays, strict=True))
        zero = np.zeros((*rows, width), np.float32)
        sums = [sum((c.of(array_of[c.constant], width).reshape(zero.shape) for c in block), zero) for block in blocks]
        return np.concatenate([total.T for total in sums])

    tensors = [value.const for value in constants if value.const]
    return rw.constant(Tensor.derived((1, len(blocks) * width, *rows), build, *tensors, dtype=TensorProto.FLOAT))


def _as_one_operator(rw: Rewriter, op: str, found: Unrolled, weights: _Weights) -> Rewrite:
    steps, inputs, states = found
    batch = states[0].shape[0]
    width, features = numbers((states[0].shape[1], inputs[0].shape[1]))
    operands = [
        reshaped(rw, rw.op("Concat", *inputs, axis=0), len(steps), batch, features),
        _stacked(rw, weights.of_input, width, features),
        _stacked(rw, weights.of_state, width, width),
        _stacked(rw, weights.biases, width),
        ABSENT,  # the sequences' lengths
        *(reshaped(rw, state, 1, batch, width) for state in states),
    ]
    attrs = {"hidden_size": width, "linear_before_reset": 1 if op == "GRU" else None}
    y, _, *final_states = rw.node(op, operands, 1 + len(states), attrs).outputs
    each = rw.node("Split", [reshaped(rw, y, batch * len(steps), width)], len(steps), {"axis": 0}).outputs
    replacements = {step.results[0]: value for step, value in zip(steps, each, strict=True)}
    for old, new in zip(steps[-1].results[1:], final_states, strict=True):
        replacements[old] = reshaped(rw, new, batch, width)
    return replacements


def _roll_up(node: Node, rw: Rewriter, op: str, read: Callable[[Value], Cell | None]) -> Rewrite:
    h = node.output
    if h.dtype != TensorProto.FLOAT or not (last := read(h)) or h.rank != 2:
        return Refusal("it is no recurrent cell")
    if not rw.target.nests_recurrences and any(outer.op == "If" for outer in enclosing(node)):
        return Refusal("the target cannot run a recurrent operator inside an If")
    found = ending_in(last, read, node)
    if isinstance(found, Refusal):
        return found
    weights = _weights(op, found)
    if isinstance(weights, Refusal):
        return weights
    return _as_one_operator(rw, op, found, weights)


@rule("Mul", enables=("shuffles",))
@regrouping
def lstm(node: Node, rw: Rewriter) -> Rewrite:
    """Steps of an LSTM cell with the same weights, each handing its state to the next -> one LSTM."""
    return _roll_up(node, rw, "LSTM", lstm_cell)


@rule("Add", "Sub", enables=("shuffles",))
@regrouping
def gru(node: Node, rw: Rewriter) -> Rewrite:
    """Steps of a GRU cell with the same weights, each handing its state to the next -> one GRU."""
    return _roll_up(node, rw, "GRU", gru_cell)
