"""Measures what the cost model only estimates: each optional pass is skipped, then forced, and the best is kept."""

from __future__ import annotations

import shutil
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from onnxopt import graph
from onnxopt.optimizer.verification import PassError
from onnxopt.pipeline import Outcome, Plan
from onnxopt.pipeline.catalog import PASSES
from onnxopt.runtime.isolation import Progress
from onnxopt.storage.files import sha256

Build = Callable[[Plan], tuple[graph.Model, Outcome]]


@dataclass(frozen=True)
class Change:
    """One model measured against another. A figure that was not measured is None."""

    verdict: Literal["better", "same", "worse"]
    speedup: float | None = None
    kernels: int | None = None
    """How many TensorRT kernels it saves."""
    activation_bytes: int | None = None
    """How much of TensorRT's traffic it saves."""


Judge = Callable[[Path, Path], Change]
"""Measures the second model against the first."""


@dataclass(frozen=True)
class Trial:
    family: str
    choice: Literal["skip", "force"]
    change: Change
    """Against the best model so far. It is kept if it is better."""


@dataclass(frozen=True)
class Tuning:
    untuned: Change
    """The cost model's own choices, against the input."""
    trials: tuple[Trial, ...]
    """The alternatives that give another model."""
    stopped: Literal["budget", "interrupt"] | None
    reverted: bool
    """Every candidate measured worse than the input, so only the passes that keep the runtime right are run."""


@dataclass(frozen=True)
class _Candidate:
    plan: Plan
    path: Path
    fired: Collection[str]


def search(
    build: Build, judge: Judge, original: Path, plan: Plan, budget: float, scratch: Path, progress: Progress | None
) -> tuple[Plan, Tuning]:
    """The best plan found within `budget` seconds or before Ctrl-C. The first comparison is always made."""
    started, say = time.monotonic(), progress or (lambda message: None)
    seen: set[tuple[str, ...]] = set()

    def make(plan: Plan, name: str) -> _Candidate | None:
        """None for a model that has been seen."""
        model, outcome = build(plan)
        (folder := scratch / name).mkdir()
        graph.save(model, path := folder / "model.onnx")
        if (digest := tuple(map(sha256, sorted(folder.iterdir())))) in seen:
            shutil.rmtree(folder)
            return None
        seen.add(digest)
        return _Candidate(plan, path, outcome.rewrites)

    say("Tuning: the untuned model against the input")
    best = make(plan, "untuned")
    assert best
    untuned = judge(original, best.path)
    is_worse, last_step = untuned.verdict == "worse", time.monotonic() - started
    families = [name for name, entry in PASSES.items() if entry.optional and plan.selects(name)]
    steps: list[tuple[str, Literal["skip", "force"]]] = [(name, "skip") for name in families]
    steps += [(name, "force") for name in families]
    trials: list[Trial] = []
    stopped: Literal["budget", "interrupt"] | None = None
    try:
        for index, (family, choice) in enumerate(steps):
            if choice == "skip" and family not in best.fired:
                continue
            if (start := time.monotonic()) + last_step > started + budget:
                stopped = "budget"
                break
            say(f"Tuning {index + 1} of {len(steps)}: {choice} {family}")
            try:
                candidate = make(_varied(best.plan, family, choice), str(index))
            except PassError:
                continue
            if candidate:
                trials.append(Trial(family, choice, judge(best.path, candidate.path)))
                if trials[-1].change.verdict == "better":
                    is_worse = is_worse and judge(original, candidate.path).verdict == "worse"
                    best, candidate = candidate, best
                shutil.rmtree(candidate.path.parent)
            last_step = time.monotonic() - start
    except KeyboardInterrupt:
        stopped = "interrupt"
    corrective = tuple(filter(plan.selects, plan.destination.corrective_passes))
    chosen = replace(plan, passes=corrective) if is_worse else best.plan
    return chosen, Tuning(untuned, tuple(trials), stopped, reverted=is_worse)


def _varied(plan: Plan, family: str, choice: str) -> Plan:
    if choice == "skip":
        return replace(plan, skip=(*plan.skip, family))
    return replace(plan, skip=tuple(name for name in plan.skip if name != family), force=(*plan.force, family))
