"""Inlining a subgraph, and building the body of a Loop."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from onnx import TensorProto

from onnxopt.analysis.loops import Loop, Scan, State
from onnxopt.graph import ABSENT, Graph, Node, NotConstant, Type, Value
from onnxopt.passes.cleanup.branches import copy_nodes
from onnxopt.passes.rules import Rewriter
from onnxopt.passes.subgraphs import Subgraph, declaration

BRANCHES = ("then_branch", "else_branch")


def inline(rw: Rewriter, source: Graph, arguments: Sequence[Value]) -> list[Value]:
    """Copy a subgraph to where the rule is building, and infer its types for these arguments. Returns its results."""
    if source.sparse:
        raise NotConstant("the subgraph has sparse initializers")
    copies = dict(zip(source.inputs, arguments, strict=True))
    nodes = copy_nodes(source, rw.graph, copies)
    for old, new in copies.items():
        if old not in source.inputs and not new.const:
            new.type = Type()
    for node in nodes:
        node.place = rw.root.place if rw.root else node.place
        rw.shapes.update(node)
    return [copies.get(value, value) for value in source.outputs]


def _parameter(name: str, known: Type) -> Value:
    value = Value(name)
    value.type = known._replace(data=None)
    value.info = declaration(value)
    return value


class LoopDraft(Subgraph):
    """A Loop under construction, with the fields of `analysis.loops.Loop` to edit. It may start as a copy of another.

    The `final` of a state and the `stacked` of a scan are only placeholders. `emit` says what takes their place.
    """

    def __init__(self, rw: Rewriter, source: Loop | None = None, bound: Mapping[Value, Value] | None = None) -> None:
        super().__init__(rw, source.body if source else None, bound)
        self.limit, self.entry = (source.limit, source.entry) if source else (ABSENT, ABSENT)
        self.iteration = _parameter("trip", Type(TensorProto.INT64, ()))
        self.condition = self.goes_on = _parameter("going", Type(TensorProto.BOOL, ()))
        self.states: list[State] = []
        self.scans: list[Scan] = []
        if source:
            self._adopt(source, bound or {})

    def _adopt(self, source: Loop, bound: Mapping[Value, Value]) -> None:
        own = self.copy_of
        self.iteration, self.condition, self.goes_on = map(own, (source.iteration, source.condition, source.goes_on))
        carried = (state for state in source.states if state.current not in bound)
        self.states = [state._replace(current=own(state.current), updated=own(state.updated)) for state in carried]
        self.scans = [Scan(own(scan.element), scan.stacked) for scan in source.scans]

    def parameter(self, initial: Value) -> Value:
        """The current value of a new state that keeps its shape. `carry` completes it."""
        return _parameter("state", initial.type)

    def carry(self, initial: Value, current: Value, updated: Value) -> Value:
        self.states.append(State(initial, current, updated, Value()))
        return self.states[-1].final

    def scan(self, element: Value) -> Value:
        self.scans.append(Scan(element, Value()))
        return self.scans[-1].stacked

    def count_trips(self) -> State:
        """Add a state that is the number of trips so far."""
        rw, zero = self.rw, self.rw.ints(0)
        current = self.parameter(zero)
        with self.building():
            self.carry(zero, current, rw.op("Add", current, rw.ints(1)))
        return self.states[-1]

    def replace_iteration(self, number: Value) -> None:
        """Have the body read the trip's number from a scalar of its own."""
        if self.iteration.type.shape == (1,):
            with self.building():
                number = self.rw.op("Unsqueeze", number, axes=[0])
        self.graph.replace(self.iteration, number)
        self.states = [
            state._replace(updated=number) if state.updated is self.iteration else state for state in self.states
        ]
        self.scans = [scan._replace(element=number) if scan.element is self.iteration else scan for scan in self.scans]

    def run_for(self, trips: Value) -> None:
        """Make this many trips, whatever the condition."""
        self.limit, self.entry, self.goes_on = trips, ABSENT, self.condition

    def emit(self, wanted: Sequence[Value]) -> dict[Value, Value]:
        """Add the Loop, without the states and scans that the wanted results do not need. Gives those results."""
        scans = [scan for scan in self.scans if scan.stacked in wanted]
        states = self._live_states(wanted, [self.goes_on, *(scan.element for scan in scans)])
        inputs = [self.iteration, self.condition, *(state.current for state in states)]
        outputs = [self.goes_on, *(state.updated for state in states), *(scan.element for scan in scans)]
        entry = self.entry or self.rw.scalar(True, TensorProto.BOOL)
        operands = [self.limit, entry, *(state.initial for state in states)]
        placeholders = [*(state.final for state in states), *(scan.stacked for scan in scans)]
        loop = self.rw.node("Loop", operands, len(placeholders), {"body": self.finish(outputs, inputs)})
        return {old: new for old, new in zip(placeholders, loop.outputs, strict=True) if old in wanted}

    def _live_states(self, wanted: Sequence[Value], roots: Sequence[Value]) -> list[State]:
        """The states that are wanted or that the roots depend on. The nodes that none of them needs are removed."""
        updates = {state.current: state.updated for state in self.states}
        pending = [*roots, *(state.current for state in self.states if state.final in wanted)]
        live: set[Value] = set()
        while pending:
            if (value := pending.pop()) in live:
                continue
            live.add(value)
            if value in updates:
                pending.append(updates[value])
            elif value.producer and value.producer.graph is self.graph:
                pending += value.producer.operands()
        for node in [node for node in self.graph.nodes if live.isdisjoint(node.outputs)]:
            self.graph.remove(node)
        return [state for state in self.states if state.current in live]


def loop_at(node: Node) -> Loop:
    """The view of a Loop that a rule may replace."""
    if not Loop.is_well_formed(node) or not read_results(node):
        raise NotConstant("its body does not match it, or nothing reads it")
    return Loop(node)


def read_results(node: Node) -> list[Value]:
    return [value for value in node.outputs if value.uses]
