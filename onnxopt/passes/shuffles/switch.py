"""Rebuilding some of a region's nodes in their new layout."""

from __future__ import annotations

import graphlib
from collections.abc import Iterable
from typing import NamedTuple

from onnxopt.graph import Node, Value
from onnxopt.layout import Shuffle
from onnxopt.ops.crossing import Crossing, chain
from onnxopt.passes.rules import Rewriter
from onnxopt.passes.shuffles.chains import reshaped, shuffled
from onnxopt.passes.shuffles.region import uses_past_shuffles
from onnxopt.symbolic import Dim, is_resolved


def switch(rw: Rewriter, switched: dict[Node, Crossing]) -> dict[Value, Value]:
    """Rebuild the nodes, and give every other reader of their results the values as they were."""
    layouts = _Layouts(rw)
    for node in _producers_first(switched):
        layouts.rebuild(node, switched[node])
    replacements = {}
    for result in layouts.rebuilt:
        for value, _, reader, slot in uses_past_shuffles(result):
            reads_new_layout = reader in switched and switched[reader].shuffles[slot] is not None
            if not reads_new_layout:
                replacements[value] = layouts.viewed(value, Shuffle.identity(value.shape))
    return replacements


def _producers_first(switched: dict[Node, Crossing]) -> Iterable[Node]:
    def sources(node: Node) -> list[Node]:
        data = (value for value, view in zip(node.inputs, switched[node].shuffles, strict=False) if view)
        producers = (chain(value)[0].producer for value in data)
        return [producer for producer in producers if producer and producer in switched]

    return graphlib.TopologicalSorter({node: sources(node) for node in switched}).static_order()


class _Rebuilt(NamedTuple):
    value: Value
    back: Shuffle
    """What leads from it to the old result."""


class _Layouts:
    """Gives any view of a value by the shortest way, from the rebuilt result behind it if there is one."""

    def __init__(self, rw: Rewriter) -> None:
        self._rw = rw
        self.rebuilt: dict[Value, _Rebuilt] = {}
        """By the old result."""
        self._shuffled: dict[tuple[Value, Shuffle], Value] = {}

    def rebuild(self, node: Node, crossing: Crossing) -> None:
        self._rw.root = node
        operand_views = crossing.shuffles[: len(node.inputs)]
        result_views = crossing.shuffles[len(node.inputs) :]
        operands = [
            self.viewed(value, view) if view else value for value, view in zip(node.inputs, operand_views, strict=True)
        ]
        results = crossing.emit(self._rw, operands)
        for old, new, view in zip(node.outputs, results, result_views, strict=False):
            if view:
                self.rebuilt[old] = _Rebuilt(_fitted(self._rw, new, view), view.inverse())

    def viewed(self, value: Value, view: Shuffle) -> Value:
        if value.const:
            return self._shuffle(value, view)
        base, path = chain(value)
        if rebuilt := self.rebuilt.get(base):
            return self._shuffle(rebuilt.value, rebuilt.back.then(path).then(view))
        if view.is_identity:
            return value
        return self._shuffle(base, path.then(view))

    def _shuffle(self, source: Value, shuffle: Shuffle) -> Value:
        if (source, shuffle) not in self._shuffled:
            self._shuffled[source, shuffle] = shuffled(self._rw, source, shuffle)
        return self._shuffled[source, shuffle]


def _fitted(rw: Rewriter, value: Value, view: Shuffle) -> Value:
    """A rebuilt result with the shape that was planned for it, which inference may express differently."""
    inferred, planned = value.type.shape, view.target
    if inferred is None or (len(inferred) == len(planned) and all(map(_may_be, inferred, planned))):
        value.type = value.type._replace(shape=planned)
    return reshaped(rw, value, *planned)


def _may_be(inferred: Dim, planned: Dim) -> bool:
    return inferred == planned or not (is_resolved(inferred) or planned == 1)
