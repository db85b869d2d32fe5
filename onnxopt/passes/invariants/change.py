"""The net effect of a transaction, which is all that an invariant sees of it."""

from __future__ import annotations

from typing import NamedTuple, Protocol

from onnxopt.graph import Journal, Node, Value
from onnxopt.passes.rules import Refusal


class Change(NamedTuple):
    """A node that the transaction made and dropped again is neither added nor removed."""

    added: list[Node]
    removed: list[Node]
    substitutes: list[Value]
    """The values that took the place of another as an operand."""

    @staticmethod
    def since(journal: Journal, mark: int) -> Change:
        edits = journal.edits[mark:]
        made = journal.added_since(mark)
        return Change(
            added=[node for node in made if node.alive],
            removed=[node for node, slot, _ in edits if slot == Journal.REMOVED and node not in made],
            substitutes=[node.inputs[slot] for node, slot, _ in edits if slot >= 0],
        )


class Invariant(Protocol):
    def objection(self, change: Change) -> Refusal | None:
        """Why the change must be undone, if it must."""
