"""Why TensorRT refused a model, and what would help. Both are found by trying."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from onnxopt.analysis.blockers import Blocker, find_blockers
from onnxopt.analysis.shapes import Shapes
from onnxopt.commands.diagnosis.bisection import FailingSubgraph, smallest_failing
from onnxopt.commands.diagnosis.remedies import OPTIMIZE, legalize, with_remedies
from onnxopt.errors import InputError
from onnxopt.graph import Model, load, save
from onnxopt.runtime.isolation import Progress
from onnxopt.runtime.runner import RunError
from onnxopt.runtime.tensorrt.edition import find_edition
from onnxopt.runtime.tensorrt.options import EngineOptions, Profile
from onnxopt.runtime.tensorrt.trials import Trial, trials

FAILING = "failing.onnx"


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
