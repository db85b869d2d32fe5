"""The feeds that models are timed on, and the outputs that they are compared with."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace

from onnxopt import data as feeds
from onnxopt.arguments import SizeRange
from onnxopt.data.generator import InputGenerator
from onnxopt.errors import InputError
from onnxopt.options import InputOptions
from onnxopt.runtime.recording import Case, SampleError
from onnxopt.runtime.runner import RunError
from onnxopt.session import Session, Workspace
from onnxopt.sizing import Sizes

_MAX_SWEEP = 256


def sweep(base: InputGenerator, feeding: InputOptions) -> list[InputGenerator]:
    """One generator for each sample and each combination of sizes. Without samples, the base's sizes fill the gaps."""
    dims = feeding.dims or {}
    choices = list(map(_timed, dims.values()))
    combinations = list(itertools.islice(itertools.product(*choices), _MAX_SWEEP + 1))
    if not 0 < len(combinations) <= _MAX_SWEEP:
        raise InputError(f"A sweep has from 1 to {_MAX_SWEEP} combinations of sizes. Give other sizes.")
    sizes = [feeds.resolve_sizes(base.specs, feeding.shapes, dict(zip(dims, one, strict=True))) for one in combinations]
    if not base.given:
        return [_at(base, size) for size in sizes]
    return [replace(base, given=[feed], sizes=size) for feed in base.given for size in sizes]


def _timed(sizes: int | Sequence[int]) -> Sequence[int]:
    return [sizes.typical] if isinstance(sizes, SizeRange) else sizes if isinstance(sizes, Sequence) else [sizes]


def _at(base: InputGenerator, sizes: Sizes) -> InputGenerator:
    """The base's own sizes give way where these require it."""
    solved = base.space.near(base.sizes, sizes) if base.sizes and sizes else {**base.sizes, **sizes}
    fixed = {name: solved[name] for name in (*base.sizes, *sizes)}
    return replace(base, sizes=fixed, memory=None if fixed else base.memory)


def cases_of(workspace: Workspace, generators: Sequence[InputGenerator]) -> list[Case]:
    """A feed for each generator, with the outputs of the session's model as far as it gives any twice.

    A sample that the model refuses is left out, if it accepts another.
    """
    if not isinstance(workspace, Session):
        return list(map(_without_outputs, generators))
    runs = [_recorded(workspace, generator) for generator in generators]
    accepts_any = not all(isinstance(run, SampleError) for run in runs)
    cases = []
    for generator, run in zip(generators, runs, strict=True):
        if isinstance(run, SampleError) and accepts_any:
            workspace.warn_once([feeds.left_out(generator.given[0], run)])
        else:
            cases.append(_unchecked(workspace, generator, run) if isinstance(run, RunError) else run)
    return cases


def _recorded(session: Session, generator: InputGenerator) -> Case | RunError:
    try:
        recording = session.record(session.file, generator)
    except RunError as error:
        return error
    session.warnings += (f"The output {name!r} is random, so it is not compared." for name in recording.unstable)
    return replace(recording.cases[0], outputs=recording.repeatable(recording.cases[0]))


def _unchecked(session: Session, generator: InputGenerator, error: RunError) -> Case:
    """The case for a model that ONNX Runtime cannot run. It may have TensorRT's plugins in it."""
    case = _without_outputs(generator)
    if conflict := generator.conflict(case.sizes, case.feed):
        raise InputError(f"{conflict} Give other sizes.") from error
    session.warnings.append(f"No outputs are compared, because ONNX Runtime cannot run {session.file}: {error}")
    return case


def _without_outputs(generator: InputGenerator) -> Case:
    feed = generator.first_feed()
    return Case(feed, {}, feeds.sizes_of(generator.specs, feed), generated=True)
