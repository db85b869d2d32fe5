"""Which prices an edit may have made stale."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import NamedTuple

from onnxopt.analysis import walks
from onnxopt.analysis.cost.model import MOST_SIBLINGS
from onnxopt.graph import Node, Value

_WIDE = 64
_NEARBY = 48  # nodes around a change, apart from the edited ones


def is_wide(node: Node) -> bool:
    """A node with many operands and results is priced once, and not again whenever one of them changes."""
    return len(node.inputs) + len(node.outputs) > _WIDE


def on_edited_edges(edits: Iterable[tuple[Node, int, Value]]) -> dict[Node, None]:
    """The edited nodes, and for each value that gained or lost a reader, its producer and its few other readers."""
    stale: dict[Node, None] = {}
    for node, slot, old in edits:
        is_rewired = slot >= 0
        for value in (old, node.inputs[slot]) if is_rewired else node.inputs:
            if value.producer:
                stale[value.producer] = None
            if len(value.uses) <= MOST_SIBLINGS and not value.const:
                for sibling, _ in value.uses:
                    stale[sibling] = None
        stale[node] = None
    return stale


class Vicinity(NamedTuple):
    adjacent: list[Node]
    """The edited nodes and their neighbours."""
    further: list[Node]


def vicinity(edits: Iterable[tuple[Node, int, Value]]) -> Vicinity:
    """The nodes around some edits, nearest first."""
    levels = walks.levels((node for node, _, _ in edits), _neighbours)
    edited = next(levels, [])
    adjacent = next(levels, [])[:_NEARBY]
    further = itertools.islice(itertools.chain.from_iterable(levels), _NEARBY - len(adjacent))
    return Vicinity(edited + adjacent, list(further))


def _neighbours(node: Node) -> Iterable[Node | None]:
    return () if is_wide(node) else walks.adjacent((*node.inputs, *node.outputs))
