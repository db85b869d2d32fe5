"""The nodes that are still to be visited, and the rules to try on each."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator, Sequence

from onnxopt.graph import Node
from onnxopt.passes.rules import Pass, Rule


class RuleIndex(dict[str, list[tuple[Pass, Rule]]]):
    """The rules of some passes, by operator."""

    def __init__(self, passes: Sequence[Pass], without: Rule | None = None) -> None:
        self._rules = [(p, rule) for p in passes for rule in p.rules if rule is not without]

    def __missing__(self, op: str) -> list[tuple[Pass, Rule]]:
        self[op] = [(p, rule) for p, rule in self._rules if op in rule.ops or not rule.ops]
        return self[op]

    def candidates(self, nodes: Iterable[Node]) -> list[Node]:
        """The nodes for whose operator there is a rule."""
        return [node for node in nodes if self[node.op]]


class Worklist:
    """A queue that holds a node at most once, and skips those that were removed while they waited."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self._queue = deque(nodes)
        self._waiting = set(nodes)

    def __iter__(self) -> Iterator[Node]:
        while self._queue:
            node = self._queue.popleft()
            self._waiting.discard(node)
            if node.alive:
                yield node

    def visit_next(self, nodes: Sequence[Node]) -> None:
        """Put nodes at the front, in their order. One that is waiting already keeps its turn."""
        fresh = [node for node in nodes if node not in self._waiting]
        self._waiting.update(fresh)
        self._queue.extendleft(reversed(fresh))
