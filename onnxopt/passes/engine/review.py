"""Putting a doubtful rewrite to a referee, who may measure it and overrule the estimate.

A *veto* refuses a rewrite that the estimate accepts. The cost still falls with each rewrite that stays, so every stage
ends. An *appeal* keeps one that the estimate narrowly refuses. Appeals are heard only after all the passes that would
undo them have settled, and each is upheld once at most.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import NamedTuple, Protocol

from onnxopt.analysis.cost.ledger import Checkpoint, Ledger
from onnxopt.analysis.fingerprint import fingerprint, surroundings
from onnxopt.passes.engine.blocks import Block, block_around
from onnxopt.passes.engine.outcome import RewriteKey
from onnxopt.passes.invariants import Change
from onnxopt.passes.rules import Pass, Phase, Rewriter

DOUBTFUL = (Phase.MERGE, Phase.SPECIALIZE)
"""Their gains rest on one kernel's speed against another's, and not on work that is saved."""
_LEAST_STAKE = 0.002  # of the model's time
_NARROW = 0.2  # of the time that a rewrite touches


class Doubt(NamedTuple):
    """It is the same in every run on one model."""

    rewrite: RewriteKey
    is_appeal: bool


class Evidence(NamedTuple):
    """It is gathered only if the referee asks."""

    likeness: Callable[[], Hashable]
    """Equal for the same rewrite of blocks that are built alike."""
    block: Callable[[], Block | None]


class Referee(Protocol):
    @property
    def hears_appeals(self) -> bool: ...

    def overrules(self, doubt: Doubt, evidence: Evidence) -> bool:
        """Whether the estimate is wrong. A doubt gets the same answer whenever it is raised."""


class Review:
    def __init__(self, rw: Rewriter, referee: Referee) -> None:
        self._rw, self._referee = rw, referee
        self.hears_appeals = False
        self._upheld: set[RewriteKey] = set()

    def covers(self, p: Pass) -> bool:
        return p.optional and p.phase in DOUBTFUL

    def keeps(self, key: RewriteKey, ledger: Ledger, since: Checkpoint, mark: int, pays: bool) -> bool:
        """The last word on the open rewrite, of which the estimate says whether it `pays`."""
        if not pays:  # the ledger gave up on it early
            ledger.price_around(since.edits)
        touched = ledger.former_cost(since).cpu_ns
        rise = ledger.total.cpu_ns - since.total.cpu_ns  # none, where the follow-ups have undone it
        if not rise or touched < _LEAST_STAKE * since.total.cpu_ns:
            return pays
        evidence = Evidence(
            lambda: self._likeness(key, mark), lambda: block_around(self._rw.model, mark, self._rw.sizes)
        )
        if pays:
            return not self._referee.overrules(Doubt(key, is_appeal=False), evidence)
        is_narrow = rise <= _NARROW * touched
        if is_narrow and key not in self._upheld and self._referee.overrules(Doubt(key, is_appeal=True), evidence):
            self._upheld.add(key)
            return True
        return False

    def _likeness(self, key: RewriteKey, mark: int) -> Hashable:
        change = Change.since(self._rw.model.graph.journal, mark)
        nodes = [node for node in surroundings(change.added, 1) if node.alive]
        return key.rule, tuple(node.op for node in change.removed), fingerprint(nodes)
