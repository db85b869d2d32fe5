"""Short recurrences inside an If, written out step by step. TensorRT cannot build them there as they are."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from onnx import helper

from onnxopt.graph import Node, Value
from onnxopt.passes.rules import Refusal, Rewrite, Rewriter
from onnxopt.targets.tensorrt.legalize.rules import legalizer
from onnxopt.targets.tensorrt.limits.control_flow import RECURRENT

MAX_STEPS = 32
_ACTIVATIONS = {"LSTM": ("Sigmoid", "Tanh", "Tanh"), "GRU": ("Sigmoid", "Tanh"), "RNN": ("Tanh",)}
State = tuple[Value, ...]


class _Cell(NamedTuple):
    """One direction of a recurrent node."""

    rw: Rewriter
    node: Node
    hidden: int
    weights: Value
    """The transposed recurrence weights."""
    bias: Value

    def gates(self, value: Value, count: int) -> list[Value]:
        return list(self.rw.node("Split", [value], count, {"axis": 1, "split": [self.hidden] * count}).outputs)

    def recur(self, h: Value) -> Value:
        return self.rw.op("Add", self.rw.op("MatMul", h, self.weights), self.bias)


def _rnn(cell: _Cell, x: Value, state: State) -> State:
    return (cell.rw.op("Tanh", cell.rw.op("Add", x, cell.recur(state[0]))),)


def _lstm(cell: _Cell, x: Value, state: State) -> State:
    op, (h, c) = cell.rw.op, state
    i, o, f, g = cell.gates(op("Add", x, cell.recur(h)), 4)
    c = op("Add", op("Mul", op("Sigmoid", f), c), op("Mul", op("Sigmoid", i), op("Tanh", g)))
    return op("Mul", op("Sigmoid", o), op("Tanh", c)), c


def _gru(cell: _Cell, x: Value, state: State) -> State:
    op, (h,) = cell.rw.op, state
    (xz, xr, xn), (hz, hr, hn) = cell.gates(x, 3), cell.gates(cell.recur(h), 3)
    z, r = op("Sigmoid", op("Add", xz, hz)), op("Sigmoid", op("Add", xr, hr))
    if cell.node.attrs.get("linear_before_reset"):
        hn = op("Mul", r, hn)
    else:
        hn = cell.gates(cell.recur(op("Mul", r, h)), 3)[2]
    n = op("Tanh", op("Add", xn, hn))
    return (op("Add", n, op("Mul", z, op("Sub", h, n))),)


_STEPS: dict[str, Callable[[_Cell, Value, State], State]] = {"LSTM": _lstm, "GRU": _gru, "RNN": _rnn}


def _run(node: Node, rw: Rewriter, hidden: int, direction: int, times: range) -> tuple[Value, State]:
    """One direction's results: every step's h as [steps, 1, batch, hidden], and the last state."""

    def own(value: Value, index: int = direction) -> Value:
        return rw.op("Gather", value, rw.ints(index), axis=0)

    x, w, r = node.inputs[:3]
    dtype, width = helper.tensor_dtype_to_np_dtype(x.dtype), hidden * {"LSTM": 4, "GRU": 3, "RNN": 1}[node.op]
    biases = own(node.input(3)) if node.input(3) else rw.constant(np.zeros(2 * width, dtype))
    input_bias, bias = rw.node("Split", [biases], 2, {"axis": 0, "split": [width, width]}).outputs
    cell, w = _Cell(rw, node, hidden, rw.op("Transpose", own(r)), bias), rw.op("Transpose", own(w))
    initial = (node.input(slot) for slot in ((5, 6) if node.op == "LSTM" else (5,)))
    state = tuple(own(value) if value else rw.constant(np.zeros((1, hidden), dtype)) for value in initial)
    every = {}
    for time in times:
        state = _STEPS[node.op](cell, rw.op("Add", rw.op("MatMul", own(x, time), w), input_bias), state)
        every[time] = rw.op("Unsqueeze", state[0], axes=[0, 1])
    last = tuple(rw.op("Unsqueeze", value, axes=[0]) for value in state)
    return rw.op("Concat", *(every[time] for time in sorted(every)), axis=0), last


@legalizer(*RECURRENT)
def unroll_recurrence(node: Node, rw: Rewriter) -> Rewrite:
    """LSTM, GRU or RNN -> its equations for each step, inside an If, when the steps are a small fixed number."""
    attrs, steps, hidden = node.attrs, node.inputs[0].shape[0], node.inputs[2].shape[-1]
    if not isinstance(steps, int) or not 0 < steps <= MAX_STEPS or not isinstance(hidden, int):
        return Refusal(f"it does not have a fixed number of steps up to {MAX_STEPS}")
    forward, backward = range(steps), range(steps - 1, -1, -1)
    orders = {"reverse": [backward], "bidirectional": [forward, backward]}.get(attrs.get("direction", ""), [forward])
    standard = _ACTIVATIONS[node.op] * len(orders)
    is_plain = attrs.get("activations", standard)[: len(standard)] == standard and "clip" not in attrs
    if not is_plain or attrs.get("layout") or attrs.get("input_forget") or node.input(4) or node.input(7):
        return Refusal("it has lengths, peepholes, or another layout or activation than the usual")
    every, last = zip(*(_run(node, rw, hidden, i, times) for i, times in enumerate(orders)), strict=True)
    results = [rw.op("Concat", *every, axis=1), *(rw.op("Concat", *parts, axis=0) for parts in zip(*last, strict=True))]
    return {old: new for old, new in zip(node.outputs, results, strict=False) if old.uses}
