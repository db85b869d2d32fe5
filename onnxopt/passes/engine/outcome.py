"""What a run of the engine reports, and the trace that records its steps."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from onnxopt.analysis.cost import Cost
from onnxopt.graph import Node, label
from onnxopt.passes.invariants import Change
from onnxopt.passes.rules import Pass, Rule


@dataclass(frozen=True)
class RewriteKey:
    """Names a top-level rewrite, in the same way in every run on one model."""

    pass_name: str
    rule: str
    op: str
    """The root's operator; empty for bulk work."""
    position: int
    """Which of the model's own nodes the root is, or descends from. For bulk work, how often it has run before."""


@dataclass(frozen=True, slots=True)
class NodeLabel:
    label: str
    op: str


class FollowUp(NamedTuple):
    """A rewrite that ran within another, and was committed with it."""

    pass_name: str
    rule: str


@dataclass(frozen=True, slots=True)
class RewriteStep:
    """A committed top-level rewrite. Its nodes and costs are the net effect of it and its follow-ups."""

    pass_name: str
    rule: str
    summary: str
    """The first line of the rule's docstring."""
    root: NodeLabel
    removed: tuple[NodeLabel, ...]
    added: tuple[NodeLabel, ...]
    follow_ups: tuple[FollowUp, ...]
    cost_before: Cost | None
    """Of the whole model. None in a stage that has no cost-guarded pass."""
    cost_after: Cost | None


@dataclass(frozen=True, slots=True)
class RefusalStep:
    """The last time that a rule left a node alone."""

    pass_name: str
    rule: str
    summary: str
    root: NodeLabel
    reason: str
    cost_before: Cost | None
    """Of the whole model. None unless the rule built a replacement that the cost model rejected."""
    cost_after: Cost | None
    """What the last such replacement would have cost."""


@dataclass(frozen=True, slots=True)
class BulkStep:
    """A pass's work on the whole model at once."""

    pass_name: str
    rule: str
    summary: str
    count: int


Step: TypeAlias = RewriteStep | RefusalStep | BulkStep


@dataclass
class Outcome:
    """What the passes did."""

    rewrites: Counter[str] = field(default_factory=Counter)
    """How many rewrites each pass made, follow-ups included."""
    gains: dict[str, Cost] = field(default_factory=dict)
    """By how much each cost-guarded pass lowered the estimated cost."""
    cpu_ns: Counter[str] = field(default_factory=Counter)
    """The result's estimated time in each operator. It is empty if no pass is cost-guarded."""
    refusals: dict[tuple[Node, str], str] = field(default_factory=dict)
    """Why a cost-guarded pass, given by name, last left a node alone."""
    warnings: list[str] = field(default_factory=list)
    committed: int = 0
    """How much fuel the run used: one for each top-level rewrite or piece of bulk work that was not mandatory."""
    last: RewriteKey | None = None
    """The last of those."""
    steps: list[Step] = field(default_factory=list)
    """All that happened, in order, if the run was traced."""


class Application(NamedTuple):
    """A pass's rule at one node."""

    of_pass: Pass
    rule: Rule
    root: Node


class Costs(NamedTuple):
    before: Cost | None = None
    after: Cost | None = None


class Trace:
    """Keeps one refusal for each node and rule, so its size depends on the model and not on the number of sweeps."""

    def __init__(self) -> None:
        self._steps: dict[Hashable, Step] = {}

    def steps(self) -> list[Step]:
        return list(self._steps.values())

    def rewrite(self, applied: Sequence[Application], change: Change, costs: Costs) -> None:
        """Record a top-level rewrite. It is the first of those applied, and the rest are its follow-ups."""
        (p, rule, root), *nested = applied
        self._steps[object()] = RewriteStep(
            pass_name=p.name,
            rule=rule.name,
            summary=_summary(rule.apply),
            root=_labelled(root),
            removed=tuple(map(_labelled, change.removed)),
            added=tuple(map(_labelled, change.added)),
            follow_ups=tuple(FollowUp(one.of_pass.name, one.rule.name) for one in nested),
            cost_before=costs.before,
            cost_after=costs.after,
        )

    def refusal(self, refused: Application, reason: str, costs: Costs) -> None:
        p, rule, root = refused
        key = (root, rule.apply)
        self._steps.pop(key, None)  # so that the new one comes last
        self._steps[key] = RefusalStep(p.name, rule.name, _summary(rule.apply), _labelled(root), reason, *costs)

    def bulk(self, p: Pass, work: Callable[..., object], count: int) -> None:
        self._steps[object()] = BulkStep(p.name, work.__name__, _summary(work), count)


def _summary(function: Callable[..., object]) -> str:
    return (function.__doc__ or "").partition("\n")[0]


def _labelled(node: Node) -> NodeLabel:
    return NodeLabel(label(node), node.op)
