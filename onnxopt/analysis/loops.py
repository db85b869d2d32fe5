"""A Loop by the roles of its values, and the integers in it that change by a fixed step."""

from __future__ import annotations

from typing import NamedTuple

from onnx import TensorProto

from onnxopt.analysis import walks
from onnxopt.graph import Graph, Node, Value
from onnxopt.symbolic import Dim

_COUNTERS = (TensorProto.INT32, TensorProto.INT64)
_KEEP_A_NUMBER = ("Cast", "Identity", "Reshape", "Squeeze", "Unsqueeze")
_MAX_DEPTH = 16  # of the arithmetic that is followed


class State(NamedTuple):
    """A loop-carried value: before the loop, at the start of a trip, at its end, and after the loop."""

    initial: Value
    current: Value
    updated: Value
    final: Value


class Scan(NamedTuple):
    """A scan output: what one trip gives, and all of them along a new first axis."""

    element: Value
    stacked: Value


class Induction(NamedTuple):
    """An integer that is `start + step * i` in trip i."""

    start: Dim
    step: int

    def at(self, trip: Dim) -> Dim:
        return self.start + trip * self.step

    def plus(self, other: Induction) -> Induction:
        return Induction(self.start + other.start, self.step + other.step)

    def times(self, factor: int) -> Induction:
        return Induction(self.start * factor, self.step * factor)


def past_identities(value: Value) -> Value:
    return walks.source(value, "Identity")


def number_in(value: Value) -> Dim | None:
    """The only element of an integer or boolean tensor, if it is known."""
    data = value.type.data
    return data[0] if data and len(data) == 1 else None


class Loop:
    """A view of a Loop node. `limit` and `entry` are its first two operands, and either may be absent."""

    def __init__(self, node: Node) -> None:
        self.node = node
        self.body: Graph = node.attrs["body"]
        self.limit, self.entry = node.input(0), node.input(1)
        self.iteration, self.condition, *current = self.body.inputs
        self.goes_on, *results = self.body.outputs
        self.states = list(map(State, node.inputs[2:], current, results, node.outputs))
        self.scans = list(map(Scan, results[len(current) :], node.outputs[len(current) :]))

    @staticmethod
    def is_well_formed(node: Node) -> bool:
        body = node.attrs.get("body")
        if not isinstance(body, Graph):
            return False
        return len(body.inputs) == max(len(node.inputs), 2) and len(body.outputs) == len(node.outputs) + 1

    def is_entered(self) -> bool:
        """Whether the condition is known to hold before the first trip."""
        return not self.entry or number_in(self.entry) == 1

    def never_breaks(self) -> bool:
        """Whether the condition, once it holds, is known to hold after every trip."""
        goes_on = past_identities(self.goes_on)
        return goes_on is self.condition or number_in(goes_on) == 1

    def is_counted(self) -> bool:
        """Whether the limit alone decides the number of trips."""
        return bool(self.limit) and self.is_entered() and self.never_breaks()

    def induction(self, value: Value) -> Induction | None:
        """How an integer in the body, or one from outside it, changes from trip to trip."""
        known = {self.iteration: Induction(0, 1)}
        for state in self.states:
            start, step = number_in(state.initial), _step(state)
            if start is not None and step is not None:
                known[state.current] = Induction(start, step)
        return _affine(value, known, _MAX_DEPTH)


def _step(state: State) -> int | None:
    """What each trip adds to a carried integer."""
    update = _affine(state.updated, {state.current: Induction(0, 1)}, _MAX_DEPTH)
    return update.start if update and update.step == 1 and isinstance(update.start, int) else None


def _affine(value: Value, known: dict[Value, Induction], depth: int) -> Induction | None:
    if value.dtype not in _COUNTERS:
        return None
    if value in known:
        return known[value]
    if (number := number_in(value)) is not None:
        return Induction(number, 0)
    node = value.made_by("Add", "Sub", "Mul", *_KEEP_A_NUMBER)
    if not node or not depth:
        return None
    if node.op in _KEEP_A_NUMBER:
        return _affine(node.inputs[0], known, depth - 1)
    left, right = (_affine(operand, known, depth - 1) for operand in node.inputs)
    if left is None or right is None:
        return None
    if node.op != "Mul":
        return left.plus(right if node.op == "Add" else right.times(-1))
    for factor, other in ((left, right), (right, left)):
        if factor.step == 0 and isinstance(factor.start, int):
            return other.times(factor.start)
    return None
