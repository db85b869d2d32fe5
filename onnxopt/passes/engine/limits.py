"""Fuel and bans: the means to find one wrong rewrite by bisection, and to leave it out.

Runs are deterministic, so a run with fuel N makes the first N rewrites of a run with no limit. If the model is right
with fuel 16 and wrong with 17, the last rewrite of that run is at fault, and the next run bans its key.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection

from onnxopt.graph import Graph, Node
from onnxopt.passes.engine.outcome import Outcome, RewriteKey
from onnxopt.passes.rules import Pass, Rule


class Limits:
    """Says which rewrites may still be made, and counts in the outcome those that were."""

    def __init__(self, outcome: Outcome, fuel: int | None, banned: Collection[RewriteKey]) -> None:
        self._outcome = outcome
        self._fuel = fuel
        self._banned = frozenset(banned)
        self.are_set = fuel is not None or bool(banned)
        self.exempt: Collection[Pass] = ()
        """The mandatory passes of this stage, which use no fuel and cannot be banned."""
        self._positions: dict[int, int] = {}
        self._bulk_runs: Counter[str] = Counter()

    def number_nodes(self, graph: Graph) -> None:
        """Give a position to each node that has none.

        A new node takes the `place` of the one that it replaces, so a ban outlives the rebuilding of its root.
        Places are numbered across the whole process, while positions start at 0 for each model.
        """
        for node in graph.nodes:
            self._position(node)
            for subgraph in node.subgraphs:
                self.number_nodes(subgraph)

    def _position(self, node: Node) -> int:
        return self._positions.setdefault(node.place, len(self._positions))

    def key(self, p: Pass, rule: Rule, root: Node) -> RewriteKey:
        return RewriteKey(p.name, rule.name, root.op, self._position(root))

    def next_bulk_key(self, p: Pass, name: str) -> RewriteKey:
        runs = self._bulk_runs[p.name]
        self._bulk_runs[p.name] += 1
        return RewriteKey(p.name, name, "", runs)

    def has_fuel(self, p: Pass) -> bool:
        return self._fuel is None or self._outcome.committed < self._fuel or p in self.exempt

    def bans(self, p: Pass, key: RewriteKey) -> bool:
        return key in self._banned and p not in self.exempt

    def spend(self, p: Pass, key: RewriteKey) -> None:
        if p not in self.exempt:
            self._outcome.committed += 1
            self._outcome.last = key
