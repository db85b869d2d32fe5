"""The running total of a model's cost, which follows the journal so that a trial costs only what it touches.

Each node is priced from the *states* of its operands. A state says how the runtime would hold a value: in a blocked
layout, say, or in the registers of a kernel that is still open. That is how fusions and hidden copies are found from
one edge. Take a runtime that fuses a Relu into the Conv before it:

    a = Conv(x, w)      a kernel; a is "in an open Conv"
    b = Transpose(a)    a copy; b is "plain"
    c = Relu(b)         a kernel of its own

A rewrite moves the Transpose below the Relu. The ledger reads those edits from the journal, and prices the nodes on
the edited edges again. The new Relu finds its operand in an open Conv, and is nearly free. Where a result's state
changes its readers are priced again too, and where it does not, repricing stops.

Each change of an entry is logged, so that a trial that is undone can be undone here as well.
"""

from __future__ import annotations

import itertools
from collections import Counter, deque
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

from onnxopt.analysis import walks
from onnxopt.analysis.attention import multiplies_activations
from onnxopt.analysis.cost.model import KERNEL_SHARES, MOST_SIBLINGS, Cost, CostModel, Launches
from onnxopt.analysis.cost.processors import Processor
from onnxopt.analysis.cost.work import Kind, Work, work
from onnxopt.analysis.example_sizes import ExampleSizes
from onnxopt.graph import Model, Node, Value

_MOST_PORTS = 64  # a node with more inputs and outputs is priced once, and not again whenever one of them changes
_NEARBY = 48  # nodes around a change that are checked before it is committed, apart from the edited ones
_LOCAL_KINDS = (Kind.POINTWISE, Kind.RESHAPE, Kind.TRANSPOSE, Kind.SHAPE)
"""Their prices depend only on their neighbours. The price of another kind may depend on an attention further on."""


class _Entry(NamedTuple):
    cost: Cost
    work: Work
    cpu_state: Any
    gpu_state: Any
    signature: Hashable
    """The node's types when its work was counted."""

    def has_states_of(self, other: _Entry) -> bool:
        return bool(self.cpu_state == other.cpu_state and self.gpu_state == other.gpu_state)

    def has_price_of(self, other: _Entry) -> bool:
        return self.cost == other.cost and self.work == other.work and self.has_states_of(other)


def _signature(node: Node) -> Hashable:
    """What a node's work depends on. Inference may refine the types without any edit."""
    return tuple([(value, value.type, value.const is None) for value in (*node.inputs, *node.outputs)])


def _on_edited_edges(edits: Iterable[tuple[Node, int, Value]]) -> dict[Node, None]:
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


def _neighbours(node: Node) -> Iterable[Node | None]:
    return () if node.ports > _MOST_PORTS else walks.adjacent((*node.inputs, *node.outputs))


class Checkpoint(NamedTuple):
    total: Cost
    edits: int
    """How long the journal was."""
    changes: int
    """How long the ledger's own log was."""


class Ledger:
    def __init__(self, model: Model, cost_model: CostModel, processor: Processor, sizes: ExampleSizes) -> None:
        self._journal = model.graph.journal
        self._cost_model = cost_model
        self._sizes = sizes
        self._cpu = cost_model.cpu(processor, sizes, self._cpu_state) if cost_model.cpu else None
        other = cost_model.other_processor
        self._other_cpu = cost_model.cpu(other, sizes, self._cpu_state) if cost_model.cpu and other else None
        self._other_slowness = processor.bytes_per_ns / other.bytes_per_ns if other else 0
        self._gpu = cost_model.gpu(processor, sizes, self._gpu_state) if cost_model.gpu else None
        self._entries: dict[Node, _Entry] = {}
        self._changes: list[tuple[Node, _Entry | None]] = []
        """Since the last commit, each node whose entry changed, and the entry before."""
        self._edits_seen = self._journal.mark()
        for node in model.graph.walk():
            self._entries[node] = self._entry(node, None)
        self.total = Cost(*map(sum, zip(*(entry.cost for entry in self._entries.values()), strict=True)))
        self.committed_total = self.total

    def cpu_ns_by_operator(self) -> Counter[str]:
        totals: Counter[str] = Counter()
        for node, entry in self._entries.items():
            totals[node.op] += entry.cost.cpu_ns
        return totals

    # Transactions

    def checkpoint(self) -> Checkpoint:
        """The state at the last `catch_up`. Later edits count as made since."""
        return Checkpoint(self.total, self._edits_seen, len(self._changes))

    def has_improved(self, since: Checkpoint, is_final: bool) -> bool:
        """Whether the objective has fallen and no device is harmed. If `is_final`, nearby nodes are repriced too."""
        if not self._is_better(since):
            return False
        if not is_final:
            return True
        self.price_around(since.edits)
        return self._is_better(since)

    def restore(self, checkpoint: Checkpoint) -> None:
        """Go back to a checkpoint, after the journal was undone to it."""
        while len(self._changes) > checkpoint.changes:
            node, old = self._changes.pop()
            if old:
                self._entries[node] = old
            else:
                del self._entries[node]
        self.total = checkpoint.total
        self._edits_seen = checkpoint.edits

    def commit(self) -> None:
        """Catch up, because the journal is about to be cleared."""
        self.catch_up()
        self._edits_seen = 0
        self._changes.clear()
        self.committed_total = self.total

    def _is_better(self, since: Checkpoint) -> bool:
        self.catch_up()
        change = self.total - since.total
        is_cheaper = self._cost_model.objective(change) < (0, 0, 0, 0)
        return is_cheaper and self._cost_model.is_harmless(change, lambda: self._former_cost(since))

    def _former_cost(self, since: Checkpoint) -> Cost:
        """The cost, at a checkpoint, of the nodes whose price has changed since."""
        earliest = dict(reversed(self._changes[since.changes :]))
        return sum((entry.cost for entry in earliest.values() if entry), Cost())

    # Following the journal

    def catch_up(self) -> None:
        """Price the edits that the journal has gained."""
        edits = self._journal.edits
        if self._edits_seen != len(edits):
            stale = _on_edited_edges(edits[self._edits_seen :])
            self._edits_seen = len(edits)
            self._reprice(stale, remeasure=False)

    def price_around(self, mark: int) -> None:
        """Reprice the nodes around the edits since a mark. Trials skip this, for speed."""
        self.catch_up()
        levels = walks.levels((node for node, _, _ in self._journal.edits[mark:]), _neighbours)
        edited = next(levels, [])
        adjacent = next(levels, [])[:_NEARBY]
        further = list(itertools.islice(itertools.chain.from_iterable(levels), _NEARBY - len(adjacent)))
        is_near_attention = any(map(multiplies_activations, (*edited, *adjacent, *further)))
        further = [node for node in further if self._may_be_stale(node, is_near_attention)]
        stale = dict.fromkeys([*edited, *adjacent, *further])
        self._reprice(stale, remeasure=True)

    def _may_be_stale(self, node: Node, is_near_attention: bool) -> bool:
        entry = self._entries.get(node)
        if entry is None or (is_near_attention and entry.work.kind not in _LOCAL_KINDS):
            return True
        return entry.signature != _signature(node)

    def _reprice(self, stale: dict[Node, None], remeasure: bool) -> None:
        """Price these nodes, and the readers of each whose state changes. `remeasure` also looks for changed work."""
        queue = deque(stale)
        while queue:
            node = queue.popleft()
            del stale[node]
            if not self._update(node, remeasure):
                continue
            for value in node.outputs:
                for reader, _ in value.uses:
                    if reader not in stale:
                        stale[reader] = None
                        queue.append(reader)

    def _update(self, node: Node, remeasure: bool) -> bool:
        """Bring a node's entry up to date, and say whether its readers need the same."""
        old = self._entries.get(node)
        if not node.alive:
            if old:
                self._store(node, old, None)
            return False
        if old and node.ports > _MOST_PORTS:
            return False
        has_changed = remeasure and old and old.signature != _signature(node)
        new = self._entry(node, None if has_changed else old)
        if old and new.has_price_of(old):
            return False
        self._store(node, old, new)
        return not (old and new.has_states_of(old))

    def _store(self, node: Node, old: _Entry | None, new: _Entry | None) -> None:
        self._changes.append((node, old))
        if old:
            self.total -= old.cost
            del self._entries[node]
        if new:
            self.total += new.cost
            self._entries[node] = new

    # Pricing one node

    def _entry(self, node: Node, measured: _Entry | None) -> _Entry:
        """The node's price as things stand. Its work is taken from an entry that has `measured` it already."""
        done = measured.work if measured else work(node, self._sizes)
        signature = measured.signature if measured else _signature(node)
        cpu_ns, cpu_state = self._cpu.price(node, done) if self._cpu else (0, None)
        gpu, gpu_state = self._gpu.price(node, done) if self._gpu else (Launches(), None)
        other_cpu_ns = self._on_other_cpu(node, done, cpu_ns)
        shares = round(gpu.kernels * KERNEL_SHARES)
        cost = Cost(cpu_ns, int(gpu.ns), done.moved, done.shuffles, 1, done.flops, other_cpu_ns, shares)
        return _Entry(cost, done, cpu_state, gpu_state, signature)

    def _on_other_cpu(self, node: Node, done: Work, cpu_ns: int) -> int:
        """Processors differ in their products and convolutions. The rest takes as long as a pass over its bytes."""
        if self._other_cpu and done.kind in (Kind.PRODUCT, Kind.CONV):
            return self._other_cpu.price(node, done)[0]
        return int(cpu_ns * self._other_slowness)

    def _cpu_state(self, value: Value) -> Any:
        entry = self._entries.get(value.producer) if value.producer else None
        return entry.cpu_state if entry else self._cpu and self._cpu.stored(value)

    def _gpu_state(self, value: Value) -> Any:
        entry = self._entries.get(value.producer) if value.producer else None
        return entry.gpu_state if entry else self._gpu and self._gpu.stored(value)
