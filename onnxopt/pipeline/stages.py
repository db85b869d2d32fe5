"""The order of the work, as a list of stages. Each names phases, and runs the plan's passes of those phases."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from onnxopt.graph import Model
from onnxopt.passes.cleanup.size_names import name_sizes
from onnxopt.passes.engine import Engine, Outcome
from onnxopt.passes.recognition import LOWER
from onnxopt.passes.rules import Evaluator, Pass, Phase, Rewriter
from onnxopt.pipeline.catalog import passes_of
from onnxopt.pipeline.plan import Plan

COST_GUARDED = (Phase.ROLL_UP, Phase.FOLD, Phase.LAYOUT, Phase.MERGE, Phase.SPECIALIZE)
OPTIMIZING = (Phase.CLEANUP, Phase.RECOGNIZE, Phase.RETYPE, *COST_GUARDED)


class _Run:
    """One model on its way through the stages."""

    def __init__(self, model: Model, plan: Plan, evaluate: Evaluator, report: Callable[[str], None]) -> None:
        self.model, self.plan, self._report = model, plan, report
        target = plan.destination
        self._selected = [LOWER, *(p for p in passes_of(type(target)) if plan.selects(p.name))]
        rw = Rewriter(model, evaluate, target, plan.sizes)
        self.engine = Engine(
            rw,
            self.passes((Phase.RECOGNIZE, *COST_GUARDED)),
            trace=plan.trace,
            fuel=plan.fuel,
            banned=plan.banned,
        )

    def passes(self, phases: Sequence[Phase]) -> list[Pass]:
        return [p for phase in phases for p in self._selected if p.phase is phase]

    def apply(self, title: str, passes: Sequence[Pass], mandatory: bool = False) -> bool:
        """Says whether any rule fired."""
        if not passes:
            return False
        self._report(title)
        return self.engine.run(passes, self.passes([Phase.CLEANUP]), mandatory=mandatory)


class Stage(Protocol):
    def __call__(self, run: _Run) -> None: ...


@dataclass(frozen=True)
class Apply:
    """Run the passes together until none finds anything."""

    title: str
    phases: tuple[Phase, ...]
    mandatory: bool = False
    """The model is not valid without it."""

    def __call__(self, run: _Run) -> None:
        run.apply(self.title, run.passes(self.phases), self.mandatory)


@dataclass(frozen=True)
class HeadStart:
    """Run one pass ahead of its phase, if the model has a certain operator."""

    title: str
    name: str
    op: str

    def __call__(self, run: _Run) -> None:
        if any(node.op == self.op for node in run.model.graph.walk()):
            run.apply(self.title, [p for p in run.passes(COST_GUARDED) if p.name == self.name])


@dataclass(frozen=True)
class Force:
    """Apply the passes that the plan forces, whatever they cost.

    What such a pass enables runs after it, and not within it, where it could undo it for ever.
    """

    phases: tuple[Phase, ...]

    def __call__(self, run: _Run) -> None:
        for p in run.passes(self.phases):
            if not run.plan.forces(p.name):
                continue
            unguarded = Pass(p.name, tuple(replace(rule, enables=()) for rule in p.rules))
            run.apply(f"Applying {p.name}", [unguarded])
            enabled = {name for rule in p.rules for name in rule.enables} - {p.name}
            follow_ups = [other for other in run.passes([Phase.FOLD, Phase.LAYOUT]) if other.name in enabled]
            run.apply(f"Following {p.name} up", follow_ups)


@dataclass(frozen=True)
class Settle:
    """Run the passes together on freshly inferred shapes, so that a second run on the result changes nothing."""

    phases: tuple[Phase, ...]

    def __call__(self, run: _Run) -> None:
        self._settle(run)
        if run.engine.start_afresh():
            self._settle(run)

    def _settle(self, run: _Run) -> None:
        run.engine.infer_again()
        while run.apply("Settling", run.passes(self.phases)):
            run.engine.infer_again()


@dataclass(frozen=True)
class Requantize:
    """Bring quantized products into the target's form. That changes the costs near them, so all passes run again."""

    def __call__(self, run: _Run) -> None:
        if run.apply("Requantizing for the target", run.passes([Phase.REQUANTIZE])):
            Settle(OPTIMIZING)(run)


@dataclass(frozen=True)
class Emulate:
    """Emulate what the target lacks. The new nodes come after the layouts were chosen, so those settle once more."""

    def __call__(self, run: _Run) -> None:
        if run.apply("Emulating what the target lacks", run.passes([Phase.EMULATE])):
            Settle((Phase.CLEANUP, Phase.LAYOUT))(run)
            run.apply("Restoring what the target needs", run.passes([Phase.LEGALIZE, Phase.EMULATE]))


@dataclass(frozen=True)
class Finish:
    """Do the passes' bulk work alone, since their rules would undo the target's spellings."""

    phases: tuple[Phase, ...]

    def __call__(self, run: _Run) -> None:
        run.engine.run([replace(p, rules=()) for p in run.passes(self.phases) if p.bulk])


STAGES: tuple[Stage, ...] = (
    Apply("Cleaning up", (Phase.CLEANUP,)),
    Apply("Legalizing for the target", (Phase.LEGALIZE,)),
    Apply("Recognizing spellings", (Phase.RECOGNIZE,)),
    Apply("Rolling up recurrences and rotations", (Phase.ROLL_UP,)),
    Force((Phase.ROLL_UP,)),
    Apply("Folding linear operators", (Phase.FOLD,)),
    HeadStart("Absorbing shuffles into Einsums", "shuffles", op="Einsum"),
    Apply("Choosing layouts", (Phase.FOLD, Phase.LAYOUT)),
    Force((Phase.FOLD, Phase.LAYOUT)),
    Apply("Choosing types", (Phase.RETYPE,)),
    Apply("Specializing", (Phase.MERGE, Phase.SPECIALIZE)),
    Settle(OPTIMIZING),
    Requantize(),
    Force((Phase.MERGE, Phase.SPECIALIZE)),
    Apply("Spelling for the target", (Phase.LOWER,), mandatory=True),
    Apply("Legalizing what is left", (Phase.DEQUANTIZE, Phase.LEGALIZE)),
    Emulate(),
    Finish((Phase.CLEANUP, Phase.FINISH)),
)


def run(model: Model, plan: Plan, evaluate: Evaluator, progress: Callable[[str], None] | None = None) -> Outcome:
    """Optimize a model in place. `progress` is told each stage's title as it starts."""
    report = progress or (lambda title: None)
    report("Inferring shapes")
    state = _Run(model, plan, evaluate, report)
    for stage in STAGES:
        stage(state)
    if state.engine.outcome.rewrites and not plan.selects("annotate"):
        name_sizes(model.graph, for_fusion=False)
    state.engine.outcome.warnings += state.engine.rw.warnings
    return state.engine.outcome
