"""Why TensorRT refused a model, and what would help. Both are found by trying."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from onnxopt.analysis.shapes import Shapes
from onnxopt.errors import InputError
from onnxopt.graph import Model, label, load, save
from onnxopt.runtime import ort
from onnxopt.runtime.isolation import Progress
from onnxopt.runtime.runner import RunError
from onnxopt.runtime.settings import EngineOptions
from onnxopt.targets.tensorrt.bisection import FailingSubgraph, smallest_failing
from onnxopt.targets.tensorrt.limits import Blocker, find_blockers
from onnxopt.targets.tensorrt.runtime.edition import find_edition
from onnxopt.targets.tensorrt.runtime.options import Profile
from onnxopt.targets.tensorrt.runtime.trials import Trial, trials

FAILING = "failing.onnx"
OPTIMIZE = "'onnxopt optimize --target tensorrt' rewrites it."


class Failure(NamedTuple):
    """A build that failed."""

    model: Path
    profiles: Sequence[Profile]
    options: EngineOptions
    error: str
    blockers: Sequence[Blocker]
    """The known ones, or else the node that TensorRT blames, if any."""


class Diagnosis(NamedTuple):
    blockers: Sequence[Blocker]
    repairable: bool
    failing: FailingSubgraph | None


def legalize(model: Model) -> None:
    """Make the rewrites for TensorRT that do not depend on cost. Each new node is named as the one that it replaces."""
    from onnxopt import pipeline  # a build that succeeds never loads the passes
    from onnxopt.pipeline.catalog import PASSES
    from onnxopt.targets.tensorrt.target import TensorRt

    for node in model.graph.walk():
        node.name = label(node)
    unconditional = tuple(name for name, entry in PASSES.items() if not entry.cost_guarded)
    pipeline.run(model, pipeline.Plan(TensorRt.name, unconditional), ort.evaluate)
    Shapes(model)


def with_remedies(blockers: Sequence[Blocker], legalized: Model, *, rtx: bool) -> list[Blocker]:
    """The blockers of a model, of which those that its legalized copy is rid of say so."""
    remaining = find_blockers(legalized, rtx=rtx)
    known = {blocker.node for blocker in blockers}
    still_blocked = {blocker.node for blocker in remaining}
    moved = {blocker.problem for blocker in remaining if blocker.node not in known}  # as out of a local function
    return [
        blocker if blocker.node in still_blocked or blocker.problem in moved else replace(blocker, remedy=OPTIMIZE)
        for blocker in blockers
    ]


def _builds(trial: Trial, model: Model, profiles: Sequence[Profile], file: Path) -> bool:
    save(model, file)
    try:
        trial(file, profiles, ())
    except (RunError, InputError):
        return False
    return True


def diagnose(failure: Failure, scratch: Path, progress: Progress | None) -> Diagnosis:
    """Learn what optimizing would do for the model. With no known blocker, leave what fails in `scratch / FAILING`."""
    rtx = find_edition(failure.options.device).rtx
    Shapes(model := load(failure.model))
    is_explained = bool(find_blockers(model, rtx=rtx))
    if progress:
        progress("Trying the rewrites for TensorRT")
    legalize(model)
    with trials(failure.options) as trial:
        is_clear = not find_blockers(model, rtx=rtx)
        repairable = is_clear and _builds(trial, model, failure.profiles, scratch / "legalized.onnx")
        if is_explained:
            return Diagnosis(with_remedies(failure.blockers, model, rtx=rtx), repairable, None)
        failing = smallest_failing(failure.model, failure.profiles, failure.error, trial, scratch / FAILING, progress)
    blamed = [replace(blocker, remedy=OPTIMIZE) if repairable else blocker for blocker in failure.blockers]
    return Diagnosis(blamed, repairable, failing)
