"""What the passes did and refused, from the engine's trace: all the rewrites, or the story of one node or pass.

The trace knows a node by its label and its operator. A new node takes the name of the node at which its rule applied,
so a node's story goes on under another label once it is merged into a sibling.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from onnxopt.analysis.cost import Cost
from onnxopt.arguments import unknown_name
from onnxopt.errors import InputError
from onnxopt.graph import Model, label
from onnxopt.passes.engine import BulkStep, NodeLabel, Outcome, RefusalStep, RewriteStep, Step
from onnxopt.passes.recognition import LOWER
from onnxopt.pipeline.catalog import PASSES


@dataclass(frozen=True)
class Estimate:
    """The cost models' figures for the whole model. None of them is a measurement."""

    cpu_ms: float
    """In ONNX Runtime on one core."""
    gpu_score: int
    """A GPU's kernels, traffic and arithmetic in one figure, where less is better. It is no latency."""
    moved_bytes: int
    shuffles: int
    nodes: int


@dataclass(frozen=True)
class FollowUps:
    """How often a rule applied within another's rewrite."""

    pass_name: str
    rule: str
    count: int


@dataclass(frozen=True)
class Rewritten:
    """A rewrite. Its nodes and costs include those of its follow-ups."""

    pass_name: str
    rule: str
    summary: str
    node: NodeLabel | None = None
    """Where the rule applied. None for work on the whole model at once, which lists no nodes."""
    changes: int = 1
    """More than 1 only for work on the whole model."""
    removed: tuple[NodeLabel, ...] = ()
    added: tuple[NodeLabel, ...] = ()
    follow_ups: tuple[FollowUps, ...] = ()
    cost_before: Estimate | None = None
    """None in the stages that make their rewrites whatever the cost."""
    cost_after: Estimate | None = None


@dataclass(frozen=True)
class Refused:
    """The last time that a rule left a node alone."""

    pass_name: str
    rule: str
    summary: str
    node: NodeLabel
    reason: str
    cost_before: Estimate | None
    """None unless the rule built a replacement that did not pay."""
    cost_after: Estimate | None


@dataclass(frozen=True)
class Explanation:
    subject: str | None
    """The node, output or pass that was asked about. None if all the rewrites were."""
    rewrites: tuple[Rewritten, ...]
    """In the order in which they were made."""
    refusals: tuple[Refused, ...]
    """Only for a subject."""


class Question:
    """What the user wants explained. It is put before the work starts, so that a mistyped name costs no time."""

    def __init__(self, subject: str | None, model: Model, plugins: Sequence[str], may_gain_nodes: bool) -> None:
        """If the model `may_gain_nodes` before the passes see it, an unknown name may yet turn out to be one's."""
        self._subject, self._plugins = subject, plugins
        self._passes = [*PASSES, LOWER.name, *plugins]
        self._labels = _labels_by_name(model)
        if not (may_gain_nodes or model.shell.functions) and (error := self._unknown(())):
            raise error

    def answer(self, outcome: Outcome, warnings: list[str]) -> Explanation:
        """From the outcome of a traced run. By now an unknown name is only a warning, since the model is saved."""
        plugins = [BulkStep(name, name.partition(":")[2], "", 1) for name in self._plugins if outcome.rewrites[name]]
        steps = [*plugins, *outcome.steps]
        if self._subject is None:
            return Explanation(None, _rewrites(steps), ())
        if error := self._unknown(steps):
            warnings.append(f"Nothing was explained. {error}")
        story = list(_story(steps, self._subject, self._labels.get(self._subject, self._subject)))
        return Explanation(self._subject, _rewrites(story), _refusals(story))

    def _unknown(self, steps: Sequence[Step]) -> InputError | None:
        traced = (node.label for step in steps for node in _nodes(step))
        known = dict.fromkeys([*self._passes, *self._labels, *traced])
        if self._subject is None or self._subject in known:
            return None
        return unknown_name("pass, node or node's output", self._subject, known)


def _labels_by_name(model: Model) -> dict[str, str]:
    """The label of the node that each name stands for. A node's own name outranks another's output."""
    nodes = list(model.graph.walk())
    by_output = {value.name: label(node) for node in nodes for value in node.outputs if value.name}
    return by_output | {label(node): label(node) for node in nodes}


def _story(steps: Sequence[Step], pass_name: str, node_label: str) -> Iterator[Step]:
    """The steps of the pass, and those of the node and of the nodes that take its place. Usually only one exists."""
    heirs: Counter[NodeLabel] = Counter()  # a rewrite can add several nodes of one label and operator

    def is_followed(node: NodeLabel) -> bool:
        return node.label == node_label or node in heirs

    for step in steps:
        if pass_name in _pass_names(step) or any(map(is_followed, _nodes(step))):
            yield step
        if isinstance(step, RewriteStep) and (replaced := list(filter(is_followed, step.removed))):
            heirs -= Counter(replaced)
            heirs += Counter(_heirs(replaced, step.added))


def _heirs(replaced: Sequence[NodeLabel], added: Sequence[NodeLabel]) -> list[NodeLabel]:
    """The added nodes that carry on for the replaced: those of their label, or else of their operator, or else all.

    A node with no name at all has its operator for a label, and cannot be told from the others of its kind.
    """
    labels, ops = {node.label for node in replaced}, {node.op for node in replaced}
    named = [node for node in added if node.label != node.op]
    return [node for node in named if node.label in labels] or [node for node in named if node.op in ops] or named


def _pass_names(step: Step) -> list[str]:
    follow_ups = step.follow_ups if isinstance(step, RewriteStep) else ()
    return [step.pass_name, *(follow_up.pass_name for follow_up in follow_ups)]


def _nodes(step: Step) -> tuple[NodeLabel, ...]:
    if isinstance(step, RewriteStep):
        return (step.root, *step.removed, *step.added)
    return (step.root,) if isinstance(step, RefusalStep) else ()


def _rewrites(steps: Sequence[Step]) -> tuple[Rewritten, ...]:
    return tuple(_rewritten(step) for step in steps if not isinstance(step, RefusalStep))


def _rewritten(step: RewriteStep | BulkStep) -> Rewritten:
    if isinstance(step, BulkStep):
        return Rewritten(step.pass_name, step.rule, step.summary, changes=step.count)
    follow_ups = Counter((follow_up.pass_name, follow_up.rule) for follow_up in step.follow_ups)
    return Rewritten(
        pass_name=step.pass_name,
        rule=step.rule,
        summary=step.summary,
        node=step.root,
        removed=step.removed,
        added=step.added,
        follow_ups=tuple(FollowUps(pass_name, rule, count) for (pass_name, rule), count in follow_ups.items()),
        cost_before=_estimate(step.cost_before),
        cost_after=_estimate(step.cost_after),
    )


def _refusals(steps: Sequence[Step]) -> tuple[Refused, ...]:
    return tuple(_refused(step) for step in steps if isinstance(step, RefusalStep))


def _refused(step: RefusalStep) -> Refused:
    before, after = _estimate(step.cost_before), _estimate(step.cost_after)
    return Refused(step.pass_name, step.rule, step.summary, step.root, step.reason, before, after)


def _estimate(cost: Cost | None) -> Estimate | None:
    if cost is None:
        return None
    return Estimate(cost.cpu_ns / 1e6, cost.gpu_ns, cost.moved, cost.shuffles, cost.nodes)
