"""Finds the first divergence of two models from the sketches of all their values.

A value's distance is how much it differs from the most similar value in the other model. A large distance alone proves
nothing, since the other model may have fused the value away. Take y = Relu(x @ W + b) against one Gemm and a Relu:
x @ W has no counterpart, but the sum after it has. So each value's distance is lowered to that of the values that are
computed from it. The models diverge at the first node where this distance jumps. Its result is called the culprit.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from onnxopt.commands.compare.sketch import NO_MATCH, Match, Sketch, nearest
from onnxopt.graph import Graph, Node, Value

_JUMP = 10  # the factor by which a distance must grow at one node
_NOT_ROUNDING = 300  # in rounding errors; a correct rewrite of a real model is seldom a third as far off
_COUNTERPART = 30  # a match counts as a counterpart up to this multiple of the lowered distance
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
    """The distances of one model's values from the other's."""

    def __init__(self, trace: Trace, other: Trace, ordered: bool) -> None:
        self._nodes, self._noise = trace.graph.sorted(), rounding(trace, other)
        self._matches = nearest(trace.sketches, other.sketches, ordered=ordered)
        for ours, theirs in zip(trace.failing, other.failing, strict=True):  # an output has only one counterpart
            self._matches |= nearest(_only(ours, trace), _only(theirs, other), ordered=ordered)
        self._distances = _lowered_distances(self._nodes, trace, self._matches)
        self._by_name = {value.name: value for value in self._distances}

    def culprit(self, other: _Evidence) -> tuple[Value | None, Value | None]:
        """The first value at which the distance jumps, and its counterpart in the other model, if it has one.

        A correct branch jumps too where it joins a faulty one, so a value with a counterpart is preferred.
        """
        suspects = self._suspects()
        for value in suspects:
            match = self._match(value)
            counterpart = other._by_name.get(match.name)
            if counterpart and match.distance <= _COUNTERPART * min(
                self._distances[value], other._distances[counterpart]
            ):
                return value, counterpart
        return next(iter(suspects), None), None

    def _match(self, value: Value) -> Match:
        return self._matches.get(value.name or "", NO_MATCH)

    def _suspects(self) -> list[Value]:
        """The values whose distance jumps more than rounding explains, and that depend on no other such value."""
        jumps: dict[Value, float] = {}
        for node in self._nodes:
            before = max([self._noise, *(self._distances.get(value, 0) for value in node.operands())])
            for value in node.outputs:
                if self._distances.get(value, 0) > 2 * before:
                    jumps[value] = self._distances[value] / before
        beyond_rounding = _NOT_ROUNDING * self._noise
        marked = {value for value in jumps if jumps[value] >= _JUMP and self._match(value).distance >= beyond_rounding}
        if not marked:
            largest = max(jumps.values(), default=0)
            marked = {value for value in jumps if jumps[value] >= largest / 3}
        suspects: list[Value] = []
        affected: set[Value] = set()
        for node in self._nodes:
            if affected.isdisjoint(node.operands()):
                found = [value for value in node.outputs if value in marked]
                suspects += found
                affected.update(found)
            else:
                affected.update(node.outputs)
        return suspects


def _only(value: Value, trace: Trace) -> dict[str, Sketch]:
    name = value.name or ""
    return {name: trace.sketches[name]} if name in trace.sketches else {}


def _culprits(first: Trace, second: Trace, *, ordered: bool) -> tuple[Value, Value] | None:
    """If only one culprit has a counterpart, that counterpart is the other model's culprit."""
    a, b = _Evidence(first, second, ordered), _Evidence(second, first, ordered)
    (ours, our_counterpart), (theirs, their_counterpart) = a.culprit(b), b.culprit(a)
    if our_counterpart and not their_counterpart:
        theirs = our_counterpart
    elif their_counterpart and not our_counterpart:
        ours = their_counterpart
    return (ours, theirs) if ours and theirs else None


def _lowered_distances(nodes: Sequence[Node], trace: Trace, matches: Mapping[str, Match]) -> dict[Value, float]:
    """For each activation that leads to a failing output, its distance, lowered to that of its readers.

    One reader of the whole value is enough to lower it. Of readers that take a part of it, or reduce it to integers,
    the largest distance counts.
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
