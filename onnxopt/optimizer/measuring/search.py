"""Finds the plan whose result measures best.

A result that measures worse than its input is made again with fewer passes, the most speculative going first, and at
last with none.
"""

from __future__ import annotations

import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from onnxopt import graph
from onnxopt.data import shapes_of
from onnxopt.data.generator import InputGenerator
from onnxopt.errors import BackendUnavailableError, OnnxoptError
from onnxopt.optimizer.measuring.gauges import CpuGauge, EngineGauge, Gauge
from onnxopt.optimizer.measuring.memory import Decision, Memory, structure
from onnxopt.optimizer.measuring.referees import Replay
from onnxopt.optimizer.measuring.results import Gain, estimated
from onnxopt.passes.rules import Phase
from onnxopt.pipeline import Outcome, Plan
from onnxopt.pipeline.catalog import PASSES
from onnxopt.precision.half.copies import Converter
from onnxopt.runtime.isolation import progress_bar
from onnxopt.session import Session

_RETREATS = ((Phase.SPECIALIZE,), (Phase.MERGE,), (Phase.RETYPE,), (Phase.ROLL_UP, Phase.FOLD), (Phase.LAYOUT,))
"""The phases whose optional passes are given up, in turn."""


class Made(NamedTuple):
    """A model, and the plan that gives it again without any measuring."""

    plan: Plan
    model: graph.Model
    outcome: Outcome
    gain: Gain


def gauge_for(session: Session, generator: InputGenerator, plan: Plan, converter: Converter) -> Gauge | None:
    """None for a target that measures nothing, or whose runtime is not installed."""
    if plan.destination.plans_for_host:
        return CpuGauge(session, generator, converter)
    try:
        return EngineGauge(session, generator, converter) if plan.destination.builds_engines else None
    except BackendUnavailableError:
        return None


@dataclass(frozen=True)
class Measurer:
    session: Session
    gauge: Gauge
    rewrite: Callable[[Plan], tuple[graph.Model, Outcome]]
    is_edited: bool
    """Whether `rewrite` changes the model even with no pass, by a plugin or an opset. That is then the baseline."""

    def best(self, plan: Plan) -> Made:
        feeds = [shapes_of(feed) for feed in self.session.given]
        memory = Memory(self.session.model, plan, self.gauge.identity, feeds, self.is_edited)
        plan = self.gauge.calibrated(plan)
        if decision := memory.recall():
            chosen = decision.applied_to(plan)
            model, outcome = self.rewrite(chosen)
            if structure(model) == decision.result:
                return Made(chosen, model, outcome, decision.gain)
        made = self._measure(plan)
        assert isinstance(made.plan.referee, Replay)
        memory.keep(Decision(made.plan.referee, made.gain, structure(made.model)))
        return made

    def _measure(self, plan: Plan) -> Made:
        stopwatch = self.gauge.stopwatch(plan)
        model, outcome = self.rewrite(replace(plan, referee=stopwatch))
        replay = stopwatch.replay() if stopwatch else Replay(frozenset())
        made = self._no_worse(Made(replace(plan, referee=replay), model, outcome, Gain()))
        timed = stopwatch.blocks_timed if stopwatch else 0
        return made._replace(gain=replace(made.gain, blocks_timed=timed, overruled=len(replay.overruled)))

    def _no_worse(self, made: Made) -> Made:
        if obstacle := self.gauge.obstacle(made.model, made.outcome):
            return made._replace(gain=estimated(made.model, made.outcome, obstacle))
        baseline = self._saved(self.rewrite(replace(made.plan, passes=()))[0]) if self.is_edited else self.session.file
        for attempt in self._retreats(made):
            self.session.say(f"Measuring {progress_bar(1)} the result against the input")
            file = self._saved(attempt.model)
            try:
                reading = self.gauge.read(baseline, file)
            except OnnxoptError as error:
                gain = estimated(attempt.model, attempt.outcome, str(error).rstrip("."))
                return attempt._replace(gain=replace(gain, withheld=attempt.gain.withheld))
            finally:
                shutil.rmtree(file.parent)
            if not reading.is_worse:
                break
        return attempt._replace(gain=replace(reading.gain, withheld=attempt.gain.withheld))

    def _retreats(self, made: Made) -> Iterator[Made]:
        """The result, and then each that differs from the one before."""
        yield (last := made)
        withheld: tuple[str, ...] = ()
        groups = [[name for name, p in PASSES.items() if p.optional and p.phase in phases] for phases in _RETREATS]
        rest = [name for name in PASSES if name not in made.plan.destination.corrective_passes]
        for group in [*groups, rest]:
            while fired := [name for name in group if last.outcome.rewrites[name] and name not in withheld]:
                withheld += tuple(fired)
                plan = replace(made.plan, skip=(*made.plan.skip, *withheld))
                yield (last := Made(plan, *self.rewrite(plan), Gain(withheld=withheld)))

    def _saved(self, model: graph.Model) -> Path:
        graph.save(model, path := self.session.new_folder() / "model.onnx")
        return path
