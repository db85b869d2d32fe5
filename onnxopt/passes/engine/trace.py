"""Records what the engine does, in plain values that keep no graph alive."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple

from onnxopt.analysis.cost import Cost
from onnxopt.graph import Node, label
from onnxopt.passes.engine.outcome import BulkStep, FollowUp, NodeLabel, RefusalStep, RewriteStep, Step
from onnxopt.passes.invariants import Change
from onnxopt.passes.rules import Pass, Rule


class Application(NamedTuple):
    """A pass's rule at one node."""

    of_pass: Pass
    rule: Rule
    root: Node


class Costs(NamedTuple):
    before: Cost | None = None
    after: Cost | None = None


class Trace:
    """Keeps one refusal for each node and rule, so its size follows the model's and not the number of sweeps."""

    def __init__(self) -> None:
        self._steps: dict[Hashable, Step] = {}
        self._summaries: dict[Callable[..., object], str] = {}

    def steps(self) -> list[Step]:
        return list(self._steps.values())

    def rewrite(self, applied: Sequence[Application], change: Change, costs: Costs) -> None:
        """Record a top-level rewrite, which is the first of those applied."""
        (p, rule, root), *nested = applied
        self._append(
            RewriteStep(
                pass_name=p.name,
                rule=rule.name,
                summary=self._summary(rule.apply),
                root=_labelled(root),
                removed=_all_labelled(change.removed),
                added=_all_labelled(change.added),
                follow_ups=tuple(FollowUp(one.of_pass.name, one.rule.name, _labelled(one.root)) for one in nested),
                cost_before=costs.before,
                cost_after=costs.after,
            )
        )

    def refusal(self, refused: Application, reason: str, costs: Costs) -> None:
        p, rule, root = refused
        subject = (root, rule.apply)
        self._steps.pop(subject, None)  # so that the new one stands last
        self._steps[subject] = RefusalStep(
            p.name, rule.name, self._summary(rule.apply), _labelled(root), reason, costs.before, costs.after
        )

    def bulk(self, p: Pass, work: Callable[..., object], count: int) -> None:
        self._append(BulkStep(p.name, work.__name__, self._summary(work), count))

    def _append(self, step: Step) -> None:
        self._steps[object()] = step

    def _summary(self, function: Callable[..., object]) -> str:
        if function not in self._summaries:
            self._summaries[function] = (inspect.getdoc(function) or "").partition("\n")[0]
        return self._summaries[function]


def _labelled(node: Node) -> NodeLabel:
    return NodeLabel(label(node), node.op)


def _all_labelled(nodes: Iterable[Node]) -> tuple[NodeLabel, ...]:
    return tuple(map(_labelled, nodes))
