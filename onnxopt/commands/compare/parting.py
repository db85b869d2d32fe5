"""Where two models part, judged from the sketches of all their values.

A value with no counterpart proves nothing, since the other model may have fused it away. So each value's distance is
lowered to that of the values computed from it, and the models part at the node where this distance leaps.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from onnxopt.commands.compare.sketch import NO_MATCH, Match, Sketch, nearest
from onnxopt.graph import Graph, Node, Value

_LEAP = 10
_NOT_ROUNDING = 300  # roundings; an honest rewrite of a real model seldom strays a third as far
_TWIN = 30  # a value this much further from its nearest than what follows it has no counterpart
_READS_A_PART = frozenset({"Gather", "GatherElements", "GatherND", "Slice", "Split"})
_READS_NO_ELEMENT = frozenset({"Shape", "Size"})


@dataclass(frozen=True)
class Trace:
    """One model's run: the sketch of each value that depends on the inputs' elements, and the outputs that differ."""

    graph: Graph
    sketches: Mapping[str, Sketch]
    failing: Sequence[Value]


def activations(graph: Graph) -> list[Value]:
    """The inputs and what is computed from their elements, in order. Constants and shape arithmetic are left out."""
    found = dict.fromkeys(value for value in graph.inputs if not value.default)
    for node in graph.sorted():
        if node.op not in _READS_NO_ELEMENT and any(value in found for value in node.operands()):
            found.update(dict.fromkeys(value for value in node.outputs if value.name))
    return list(found)


def find(first: Trace, second: Trace) -> tuple[Value, Value] | None:
    """The first value in each model that the other fails to reproduce.

    Layouts are ignored at first. If that finds nothing, or blames a node that both models have alike, then the order
    of the elements is itself the fault.
    """
    loose = _culprits(first, second, ordered=False)
    if loose and not _alike(*loose, first, second):
        return loose
    return _culprits(first, second, ordered=True) or loose


def rounding(*traces: Trace) -> float:
    return max((item.rounding for trace in traces for item in trace.sketches.values()), default=1.0)


class _Evidence:
    """How one model's values stand to the other's."""

    def __init__(self, trace: Trace, other: Trace, ordered: bool) -> None:
        self._nodes, self._noise = trace.graph.sorted(), rounding(trace, other)
        self._matches = nearest(trace.sketches, other.sketches, ordered=ordered)
        for ours, theirs in zip(trace.failing, other.failing, strict=True):  # an output has only one counterpart
            self._matches |= nearest(_only(ours, trace), _only(theirs, other), ordered=ordered)
        self._distances = _lasting_distances(self._nodes, trace, self._matches)
        self._by_name = {value.name: value for value in self._distances}

    def culprit(self, other: _Evidence) -> tuple[Value | None, Value | None]:
        """The first value at which the distance leaps, and what stands for it in the other model, if anything does.

        A branch that was merely rewritten leaps too if it joins a faulty one, so a value with a twin goes first.
        """
        suspects = self._suspects()
        for value in suspects:
            match = self._match(value)
            twin = other._by_name.get(match.name)
            if twin and match.distance <= _TWIN * min(self._distances[value], other._distances[twin]):
                return value, twin
        return next(iter(suspects), None), None

    def _match(self, value: Value) -> Match:
        return self._matches.get(value.name or "", NO_MATCH)

    def _suspects(self) -> list[Value]:
        """The values that leap further than rounding explains, and that are not computed from another such value."""
        distances, leaps = self._distances, dict[Value, float]()
        for node in self._nodes:
            before = max([self._noise, *(distances.get(value, 0) for value in node.operands())])
            leaps |= {v: distances[v] / before for v in node.outputs if distances.get(v, 0) > 2 * before}
        sure = {v for v in leaps if leaps[v] >= _LEAP and self._match(v).distance >= _NOT_ROUNDING * self._noise}
        largest = max(leaps.values(), default=0)
        marked, tainted, suspects = sure or {v for v in leaps if leaps[v] >= largest / 3}, set[Value](), []
        for node in self._nodes:
            if tainted.isdisjoint(node.operands()):
                suspects += (found := [value for value in node.outputs if value in marked])
                tainted.update(found)
            else:
                tainted.update(node.outputs)
        return suspects


def _only(value: Value, trace: Trace) -> dict[str, Sketch]:
    name = value.name or ""
    return {name: trace.sketches[name]} if name in trace.sketches else {}


def _culprits(first: Trace, second: Trace, *, ordered: bool) -> tuple[Value, Value] | None:
    """Where one model has fused the nodes at fault, its value says which of the other's is to blame."""
    a, b = _Evidence(first, second, ordered), _Evidence(second, first, ordered)
    (ours, our_twin), (theirs, their_twin) = a.culprit(b), b.culprit(a)
    if our_twin and not their_twin:
        theirs = our_twin
    elif their_twin and not our_twin:
        ours = their_twin
    return (ours, theirs) if ours and theirs else None


def _lasting_distances(nodes: Sequence[Node], trace: Trace, matches: Mapping[str, Match]) -> dict[Value, float]:
    """For each activation that leads to a failing output, how far it is from the other model, by the best evidence.

    One reader that takes in the whole value and still agrees clears it. Readers that take a part of it, or reduce it to
    integers, clear it only together.
    """
    live, failing = set(activations(trace.graph)), set(trace.failing)
    whole: dict[Value, float] = {}
    partial: dict[Value, float] = dict.fromkeys(trace.failing, 1.0)
    distances: dict[Value, float] = {}
    for node in reversed(nodes):
        results = [value for value in node.outputs if value in live and (value in whole or value in partial)]
        for value in results:
            own = matches.get(value.name or "", NO_MATCH).distance
            distances[value] = own if value in failing else min(own, whole[value] if value in whole else partial[value])
        if results:
            after = max(distances[value] for value in results)
            result = trace.sketches.get(results[0].name or "")
            sees_all = node.op not in _READS_A_PART and result is not None and result.dtype.kind not in "biu"
            evidence, pick = (whole, min) if sees_all else (partial, max)
            for value in node.operands():
                evidence[value] = pick(after, evidence.get(value, after))
    return distances


def _alike(ours: Value, theirs: Value, first: Trace, second: Trace) -> bool:
    """Whether two values come from the same operator and weights, applied to activations of the same shapes."""
    a, b = ours.producer, theirs.producer
    assert a and b

    def same(x: Value, y: Value) -> bool:
        if x.const and y.const:
            return np.array_equal(x.const.array(), y.const.array())
        left, right = first.sketches.get(x.name or ""), second.sketches.get(y.name or "")
        return left.shape == right.shape if left and right else not x and not y

    return (a.op, a.attrs, len(a.inputs)) == (b.op, b.attrs, len(b.inputs)) and all(map(same, a.inputs, b.inputs))
