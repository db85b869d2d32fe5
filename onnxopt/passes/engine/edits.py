"""Wiring a replacement into the graph, and finding from the journal what it affected."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Iterable, Mapping

from onnxopt.analysis.shapes import Shapes, merge
from onnxopt.graph import Journal, Node, Value
from onnxopt.ops.classical import coefficient_bytes
from onnxopt.ops.crossing import SHUFFLE_OPS
from onnxopt.ops.table import is_removable
from onnxopt.passes.rules import GROWTH_BYTES, Rewriter

_MOST_PORTS = 256  # a node with more inputs and outputs waits for the next sweep, and is not tried after each change


def substitute(rw: Rewriter, replacements: Mapping[Value, Value], mark: int) -> list[Node]:
    """Redirect the uses of each old value, and remove what that leaves dead. Returns the nodes that were retyped."""
    graph = rw.model.graph
    made = graph.journal.added_since(mark)
    to_retype: list[Node] = []
    for old, new in replacements.items():
        _inherit(old, new, is_fresh=new.producer in made)
        to_retype += _readers_to_retype(old, new)
    for old, new in replacements.items():
        while new in replacements and replacements[new] is not new:
            new = replacements[new]
        graph.replace(old, new)
    replaced = [old.producer for old in replacements if old.producer]
    _remove_dead([*made, *replaced], rw.opset)
    return _propagate_types(rw.shapes, to_retype)


def _inherit(old: Value, new: Value, is_fresh: bool) -> None:
    """A value that was made to replace another takes its name, and what was known of its type."""
    if is_fresh:
        new.type = merge(old.type, new.type)
    if new.name is None and (is_fresh or not new.uses):
        new.name = old.name


def _readers_to_retype(old: Value, new: Value) -> list[Node]:
    if new.type != old.type:
        return old.consumers
    if new.const and not old.const:  # it may be a parameter, though not of a Concat, which can have very many inputs
        return [reader for reader in old.consumers if reader.op != "Concat"]
    return []


def _remove_dead(candidates: list[Node], opset: int) -> None:
    while candidates:
        node = candidates.pop()
        if node.alive and is_removable(node, opset):
            candidates += [value.producer for value in node.operands() if value.producer]
            node.graph.remove(node)


def _propagate_types(shapes: Shapes, start: Iterable[Node]) -> list[Node]:
    """Infer these nodes again, and the readers of each whose type changes. Returns those that changed."""
    retyped: dict[Node, None] = {}
    queue = deque(dict.fromkeys(start))
    while queue:
        node = queue.popleft()
        if node.alive and shapes.update(node):
            retyped[node] = None
            queue.extend(dict.fromkeys(reader for value in node.outputs for reader in value.consumers))
    return list(retyped)


def affected_nodes(journal: Journal, mark: int, retyped: Iterable[Node]) -> list[Node]:
    """The nodes at which a rule may newly apply.

    They are those that were edited or retyped, the producers whose readers changed, and, since rules see through
    shuffles, the nodes past a shuffle that has a new operand.
    """
    affected: dict[Node, None] = {}
    for node, slot, old in journal.edits[mark:]:
        is_rewired = slot >= 0
        for value in (old, node.inputs[slot]) if is_rewired else node.inputs:
            if value.producer:
                affected[value.producer] = None
        affected[node] = None
        if is_rewired:
            _add_nodes_past_shuffles(node, affected)
    affected.update(dict.fromkeys(retyped))
    made = journal.added_since(mark)
    return [node for node in affected if node.alive and (node in made or node.ports <= _MOST_PORTS)]


def _add_nodes_past_shuffles(node: Node, found: dict[Node, None]) -> None:
    while node.op in SHUFFLE_OPS:
        reader = node.output.sole_consumer
        if reader is None or reader in found:
            return
        found[reader] = None
        node = reader


def outgrows_constants(journal: Journal, mark: int, growth: float) -> bool:
    """Whether the edits add more bytes of constants, beyond those that they free, than a rewrite is allowed."""
    added = 0
    freed = sum(coefficient_bytes(node) for node, slot, _ in journal.edits[mark:] if slot == Journal.REMOVED)
    for value, uses_gained in _uses_gained(journal, mark).items():
        if not value.const or not uses_gained:
            continue
        if not value.uses:
            freed += value.const.nbytes
        elif len(value.uses) <= uses_gained:
            added += value.const.nbytes
    return added > GROWTH_BYTES + (1 + growth) * freed


def _uses_gained(journal: Journal, mark: int) -> Counter[Value]:
    gained: Counter[Value] = Counter()
    for node, slot, old in journal.edits[mark:]:
        if slot == Journal.ADDED:
            gained.update(node.inputs)
        elif slot == Journal.REMOVED:
            gained.subtract(node.inputs)
        else:
            gained[old] -= 1
            gained[node.inputs[slot]] += 1
    return gained
