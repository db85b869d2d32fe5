"""Fusion groups: the largest connected sets of nodes that satisfy a predicate and can each run as one unit."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from onnxopt.graph import Graph, Node, Value
from onnxopt.ops import Family, is_pure, operator

_SEARCH_EDGES = 1024  # a merge whose proof of acyclicity needs more is not made, which keeps the time linear
_CHUNKS = ("Split", "Slice")
_VIEWS = ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze")


@dataclass(frozen=True)
class Predicate:
    accepts: Callable[[Node], bool]
    joins: Callable[[Node, Node], bool] = lambda producer, consumer: True
    """Whether an edge between two accepted nodes may lie within a group."""


ELEMENTWISE = Predicate(
    lambda node: node.op in _CHUNKS or operator(node).family in (Family.UNARY, Family.BROADCAST),
    lambda _, consumer: consumer.op not in _CHUNKS,
)
"""One elementwise kernel, which may read its inputs in chunks."""


@dataclass(frozen=True)
class Group:
    nodes: tuple[Node, ...]
    """In order."""
    inputs: tuple[Value, ...]
    """What it reads from outside, constants aside."""
    outputs: tuple[Value, ...]


def fusion_groups(
    graph: Graph, predicate: Predicate = ELEMENTWISE, *, min_size: int = 2, recursive: bool = True
) -> list[Group]:
    """Slice a graph, and the subgraphs of the nodes that it leaves out. The graph of the groups has no cycle."""
    order = graph.sorted()
    accepted = {node for node in order if predicate.accepts(node)}
    while True:
        groups = [_group(nodes) for nodes in _slice(order, accepted, predicate) if len(nodes) >= min_size]
        if not (views := [node for group in groups for node in _mere_views(group)]):
            break
        accepted.difference_update(views)
    grouped = {node for group in groups for node in group.nodes}
    for node in order if recursive else ():
        for subgraph in node.subgraphs if node not in grouped else ():
            groups += fusion_groups(subgraph, predicate, min_size=min_size)
    return groups


def _group(nodes: list[Node]) -> Group:
    members = set(nodes)

    def is_inside(reader: Node) -> bool:
        while reader not in members and reader.graph.owner:
            reader = reader.graph.owner
        return reader in members

    read = dict.fromkeys(value for node in nodes for value in node.operands())
    inputs = [value for value in read if value and not value.const and value.producer not in members]
    outputs = [value for node in nodes for value in node.outputs if not all(is_inside(n) for n, _ in value.uses)]
    return Group(tuple(nodes), tuple(inputs), tuple(outputs))


def _mere_views(group: Group) -> list[Node]:
    """The nodes of a group whose output is only a reshape of one of its inputs or other outputs."""
    boundary, members, found = {*group.inputs, *group.outputs}, set(group.nodes), []
    for value in group.outputs:
        path = []
        while (view := value.made_by(*_VIEWS)) and view in members:
            path.append(view)
            if (value := view.inputs[0]) in boundary:
                found += path
                break
    return found


def _slice(order: list[Node], accepted: set[Node], predicate: Predicate) -> list[list[Node]]:
    index = {node: at for at, node in enumerate(order)}
    barriers, segment = 0, []
    for node in order:
        barriers += node not in accepted and not is_pure(node)
        segment.append(barriers)
    edges: list[dict[int, bool]] = [{} for _ in order]
    for at, node in enumerate(order):
        for producer in (value.producer for value in node.operands()):
            if producer is not None and (source := index.get(producer)) is not None:
                are_accepted = node in accepted and producer in accepted and segment[source] == segment[at]
                edges[source][at] = are_accepted and predicate.joins(producer, node)
    clusters = _Clusters(edges)
    while sum(clusters.merge(p, c) for p in reversed(range(len(order))) for c, joins in edges[p].items() if joins):
        pass
    members: dict[int, list[Node]] = {}
    for at, node in enumerate(order):
        if node in accepted:
            members.setdefault(clusters.find(at), []).append(node)
    return list(members.values())


class _Clusters:
    """A contraction of a DAG that keeps a topological order, so that a search for a cycle stays local.

    It starts from the merges that need no search: of neighbours with equally many barred edges on their worst path
    to an output. Any path that leaves such a cluster lowers that number, and cannot return.
    """

    def __init__(self, edges: list[dict[int, bool]]) -> None:
        self._parent = list(range(len(edges)))
        level = [0] * len(edges)
        for node in reversed(range(len(edges))):
            level[node] = max((level[reader] + (not joins) for reader, joins in edges[node].items()), default=0)
            for reader in edges[node]:
                if level[reader] == level[node]:
                    self._parent[self.find(node)] = self.find(reader)
        roots = sorted({self.find(node) for node in range(len(edges))}, key=lambda root: (-level[root], root))
        self._rank = {root: at for at, root in enumerate(roots)}
        self._after: dict[int, dict[int, bool]] = {root: {} for root in roots}
        self._before: dict[int, dict[int, bool]] = {root: {} for root in roots}
        for node, readers in enumerate(edges):
            for reader, joins in readers.items():
                self._link(self.find(node), self.find(reader), joins)

    def find(self, node: int) -> int:
        while self._parent[node] != node:
            self._parent[node] = self._parent[self._parent[node]]
            node = self._parent[node]
        return node

    def _link(self, a: int, b: int, joins: bool) -> None:
        if a != b:
            self._after[a][b] = self._before[b][a] = joins and self._after[a].get(b, True)

    def _between(self, start: int, goal: int, edges: dict[int, dict[int, bool]]) -> list[int] | None:
        """The clusters reached from `start` that rank between the two; None if one of them leads to `goal`."""
        low, high = sorted((self._rank[start], self._rank[goal]))
        found, seen, budget = [start], {start}, _SEARCH_EDGES
        for cluster in found if high - low > 1 else ():
            budget -= len(edges[cluster])
            if budget < 0 or (cluster != start and goal in edges[cluster]):
                return None
            fresh = [other for other in edges[cluster] if low < self._rank[other] < high and other not in seen]
            seen.update(fresh)
            found += fresh
        return sorted(found[1:], key=self._rank.__getitem__)

    def merge(self, producer: int, consumer: int) -> bool:
        a, b = self.find(producer), self.find(consumer)
        if a == b or not self._after[a][b]:
            return False
        later, earlier = self._between(a, b, self._after), self._between(b, a, self._before)
        if later is None or earlier is None:
            return False
        ranks = sorted(self._rank[cluster] for cluster in (a, b, *earlier, *later))
        gone, kept = sorted((a, b), key=lambda cluster: len(self._after[cluster]) + len(self._before[cluster]))
        self._rank.update(zip((*earlier, kept, gone, *later), ranks, strict=True))
        self._parent[gone] = kept
        for other, joins in self._after.pop(gone).items():
            del self._before[other][gone]
            self._link(kept, other, joins)
        for other, joins in self._before.pop(gone).items():
            del self._after[other][gone]
            self._link(other, kept, joins)
        return True
