"""Ifs that TensorRT refuses. It infers the shapes of both branches, and builds no recurrent operator in one."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from onnxopt.graph import Node, Value, numpy_dtype, parameter
from onnxopt.passes.rules import Refusal, Rewrite, Rewriter, rule
from onnxopt.passes.shape_nodes import materialize
from onnxopt.passes.subgraphs import Subgraph
from onnxopt.symbolic import Dim
from onnxopt.targets.tensorrt.legalize.masks import downstream
from onnxopt.targets.tensorrt.legalize.rules import legalizer
from onnxopt.targets.tensorrt.legalize.subgraphs import BRANCHES
from onnxopt.targets.tensorrt.legalize.tensors import (
    flattened,
    length,
    unflattened,
)
from onnxopt.targets.tensorrt.limits.control_flow import RECURRENT, is_inside_if, results_of_uneven_length

MAX_MOVED = 200
"""The most nodes that may move into the branches."""
MAX_STEPS = 32
_ACTIVATIONS = {"LSTM": ("Sigmoid", "Tanh", "Tanh"), "GRU": ("Sigmoid", "Tanh"), "RNN": ("Tanh",)}
State = tuple[Value, ...]


class _Branch(Subgraph):
    """A copy of one branch, in which the If's results stand for the branch's own."""

    def __init__(self, rw: Rewriter, node: Node, key: str) -> None:
        super().__init__(rw, node.attrs[key])
        self.copies |= zip(node.outputs, map(self.copy_of, node.attrs[key].outputs), strict=True)

    def append(self, node: Node) -> None:
        with self.building():
            copy = self.rw.like(node, *map(self.copy_of, node.inputs))
        self.copies |= zip(node.outputs, copy.outputs, strict=True)


def _join(rw: Rewriter, node: Node, branches: list[_Branch], results: list[Value]) -> dict[Value, Value]:
    """A new If that gives each branch's copy of these results."""
    graphs = (branch.finish([branch.copies[value] for value in results]) for branch in branches)
    joined = rw.node("If", node.inputs, len(results), dict(zip(BRANCHES, graphs, strict=True)))
    return dict(zip(results, joined.outputs, strict=True))


@legalizer("If")
def equalize_ranks(node: Node, rw: Rewriter) -> Rewrite:
    """f(if c then a else b) -> if c then f(a) else f(b), when a and b differ in rank and f(a) and f(b) do not."""
    branches = [_Branch(rw, node, key) for key in BRANCHES]
    moved, later = {node: None}, iter(downstream(node)[:MAX_MOVED])
    while True:
        results = [v for n in moved for v in n.outputs if any(reader not in moved for reader, _ in v.uses)]
        if all(branches[0].copies[value].rank == branches[1].copies[value].rank for value in results):
            break
        if (following := next(later, None)) is None or following.subgraphs:
            return Refusal("the ranks do not become equal soon after it")
        moved[following] = None
        for branch in branches:
            branch.append(following)
    return _join(rw, node, branches, results)


class _Sizes:
    """The sizes of an If's results, as values outside it.

    TensorRT takes no size from the elements of an If's result, but it does from a result's shape. So a size that
    depends on the branch leaves the If as the length of a dummy vector. Equal sizes share one.
    """

    def __init__(self, rw: Rewriter, node: Node, branches: list[_Branch]) -> None:
        self._rw, self._node, self._branches = rw, node, branches
        self._shared: dict[tuple[Dim, ...], Value] = {}
        self.dummies: dict[tuple[Dim, ...], Value] = {}

    def request(self, result: Value) -> list[tuple[Dim, ...]]:
        """Make the sizes of one result available. Returns a key for `get` for each axis: its size in both branches."""
        keys = list(zip(*(branch.copies[result].shape for branch in self._branches), strict=True))
        for axis, key in enumerate(keys):
            if key in self._shared or key in self.dummies:
                continue
            if key[0] == key[1] and (size := materialize(self._rw, key[:1], self._node.operands())):
                self._shared[key] = size
            else:
                self.dummies[key] = self._dummy(result, axis)
        return keys

    def _dummy(self, result: Value, axis: int) -> Value:
        dummy = Value()
        for branch in self._branches:
            with branch.building():
                branch.copies[dummy] = self._rw.op("ConstantOfShape", length(self._rw, branch.copies[result], axis))
        return dummy

    def get(self, key: tuple[Dim, ...], joined: dict[Value, Value]) -> Value:
        return self._shared.get(key) or self._rw.op("Shape", joined[self.dummies[key]])


@legalizer("If")
def equalize_lengths(node: Node, rw: Rewriter) -> Rewrite:
    """if c then a else b -> reshape(if c then flatten(a) else flatten(b)), when a and b differ in length.

    The builder fails on a result that has a size which depends on the branch beside a dynamic one which does not.
    """
    uneven = results_of_uneven_length(node)
    branches = [_Branch(rw, node, key) for key in BRANCHES]
    sizes = _Sizes(rw, node, branches)
    shapes = {result: sizes.request(result) for result in uneven}
    for branch in branches:
        with branch.building():
            branch.copies |= {result: flattened(rw, branch.copies[result]) for result in uneven}
    joined = _join(rw, node, branches, [*node.outputs, *sizes.dummies.values()])
    for result, keys in shapes.items():
        joined[result] = unflattened(rw, joined[result], [sizes.get(key, joined) for key in keys])
    return {result: joined[result] for result in node.outputs}


@rule("Squeeze")
def squeeze_by_gather(node: Node, rw: Rewriter) -> Rewrite:
    """Squeeze(x, axis) -> Gather(x, 0, axis) inside an If, when the axis may be longer while the other branch runs."""
    x, axes = node.inputs[0], parameter(node, "axes", ())
    if not is_inside_if(node) or all(x.shape[axis] == 1 for axis in axes):
        return Refusal("its axes have length 1 in every run")
    for axis in sorted((axis % x.rank for axis in axes), reverse=True):
        x = rw.op("Gather", x, rw.ints(0), axis=axis)
    return x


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


def _run_direction(node: Node, rw: Rewriter, hidden: int, direction: int, times: range) -> tuple[Value, State]:
    """One direction's results: every step's h as [steps, 1, batch, hidden], and the last state."""

    def pick(value: Value, index: int = direction) -> Value:
        return rw.op("Gather", value, rw.ints(index), axis=0)

    x, w, r = node.inputs[:3]
    dtype, width = numpy_dtype(x.dtype), hidden * {"LSTM": 4, "GRU": 3, "RNN": 1}[node.op]
    biases = pick(node.input(3)) if node.input(3) else rw.constant(np.zeros(2 * width, dtype))
    input_bias, bias = rw.node("Split", [biases], 2, {"axis": 0, "split": [width, width]}).outputs
    cell, w = _Cell(rw, node, hidden, rw.op("Transpose", pick(r)), bias), rw.op("Transpose", pick(w))
    initial = (node.input(slot) for slot in ((5, 6) if node.op == "LSTM" else (5,)))
    state = tuple(pick(value) if value else rw.constant(np.zeros((1, hidden), dtype)) for value in initial)
    every = {}
    for time in times:
        state = _STEPS[node.op](cell, rw.op("Add", rw.op("MatMul", pick(x, time), w), input_bias), state)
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
    every, last = zip(*(_run_direction(node, rw, hidden, i, times) for i, times in enumerate(orders)), strict=True)
    results = [rw.op("Concat", *every, axis=1), *(rw.op("Concat", *parts, axis=0) for parts in zip(*last, strict=True))]
    return {old: new for old, new in zip(node.outputs, results, strict=False) if old.uses}
