"""Optimizes every model of an application, and writes a folder that can take the place of the original."""

from __future__ import annotations

import filecmp
import functools
import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import NamedTuple

import onnx

from onnxopt import graph
from onnxopt.commands.folders.listing import Listing, Models, list_models
from onnxopt.commands.folders.members import Member, members_of
from onnxopt.commands.folders.output import copy_file, place_of, require_apart, staged
from onnxopt.commands.folders.results import (
    NO_SAMPLES,
    OUTSIDE_METRIC,
    ModelResult,
    OptimizedFolder,
    Timed,
    merged_warnings,
    overall_speedup,
)
from onnxopt.commands.jobs import run_jobs
from onnxopt.commands.metric import Attempt, Metric
from onnxopt.data.files import sample_files, sources_of
from onnxopt.errors import BackendUnavailableError, InputError, OnnxoptError
from onnxopt.optimizer.plugins import load_plugin
from onnxopt.optimizer.results import OptimizeResult
from onnxopt.optimizer.run import optimize_model
from onnxopt.options import ApplicationOptions, Options
from onnxopt.pipeline import Plan
from onnxopt.precision.request import Request, exact
from onnxopt.runtime.isolation import labelled, notify


class _Outcome(NamedTuple):
    options: Options
    """Those that gave the result."""
    result: OptimizeResult | None
    failure: str = ""


def optimize_folder(models: Models, output: Path | None, options: ApplicationOptions) -> OptimizedFolder:
    started = time.perf_counter()
    if output is None:
        raise InputError("Several models need an output folder. Give one with -o.")
    options = replace(options, inputs=list(sources_of(options.inputs)))
    _require_usable(options)
    listing = list_models(models, ignored=[output, *_sample_paths(options)])
    require_apart(listing, output)
    with staged(output, [*listing.models, *listing.others]) as folder:
        plain = options.for_one_model()
        members = members_of(listing, {field.name: getattr(plain, field.name) for field in fields(plain)})
        originals = {member.name: member.path for member in members}
        metric = Metric.of(options, listing.root, folder, originals)
        for name in _other_files(listing, members):
            copy_file(listing.others[name], folder / name)
        usable = [member for member in members if not member.problem and not member.lacks_samples]
        plans = {member.name: Options(**member.arguments) for member in usable}
        outcomes = _optimize_all(originals, plans, folder, options)
        if not any(outcome.result for outcome in outcomes.values()):
            name, outcome = next(iter(outcomes.items()))
            raise InputError(f"Nothing was saved, because no model could be optimized. {name}: {outcome.failure}")
        _carry_over(members, outcomes, folder)

        def again(tighter: Mapping[str, Options]) -> dict[str, Attempt]:
            outcomes.update(_optimize_all(originals, tighter, folder, options))
            _carry_over([member for member in members if member.name in tighter], outcomes, folder)
            return _attempts(outcomes)

        check = metric.keep(_attempts(outcomes), again) if metric else None
        notes = [*_merged_parts(members, folder), *(metric.warnings(_attempts(outcomes)) if metric else ())]
        bytes_after = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
    results = [_model_result(member, outcomes.get(member.name), output, options) for member in members]
    given = {*listing.models.values(), *listing.others.values(), *(f for each in members for f in each.data_files)}
    return OptimizedFolder(
        input=listing.root,
        output=output,
        models=results,
        speedup=overall_speedup(results, _timed),
        warnings=[*notes, *_warnings(results)],
        seconds=time.perf_counter() - started,
        target=options.target,
        precision=options.precision,
        bytes_before=sum(file.stat().st_size for file in {file.absolute() for file in given}),
        bytes_after=bytes_after,
        metric=check,
    )


def _require_usable(options: ApplicationOptions) -> None:
    """Refuse at once what would fail for every model."""
    request = Request.of(options.for_one_model())
    Plan.of(options.target, options.passes, options.skip, options.processor)
    for plugin in options.plugins:
        load_plugin(plugin)
    if options.choices or options.explain:
        raise InputError("--choices and --explain are for one model. Give them that model's file.")
    if options.jobs < 1:
        raise InputError(f"--jobs is {options.jobs}. Give a number from 1 up.")
    if options.jobs > 1 and any(map(callable, options.plugins)):
        raise InputError("Several jobs cannot share a plugin that is a function. Name it as in 'FILE.py:FUNCTION'.")
    request.require_samples(bool(options.inputs))


def _sample_paths(options: Options) -> list[Path]:
    """The samples that are named or that a pattern matches. They may be private, so they are not copied."""
    given = [source for source in sources_of(options.inputs) if isinstance(source, Path)]
    return [path for source in given for path in ([source] if source.exists() else sample_files(source))]


def _other_files(listing: Listing, members: Sequence[Member]) -> list[str]:
    """The files that are copied as they are. A model's external data goes with that model."""
    data = {place_of(file) for member in members for file in member.data_files}
    return [name for name, path in listing.others.items() if place_of(path) not in data]


def _optimize_all(
    originals: Mapping[str, Path], plans: Mapping[str, Options], folder: Path, shared: ApplicationOptions
) -> dict[str, _Outcome]:
    if shared.jobs == 1 or len(plans) == 1:
        found = {}
        for done, (name, options) in enumerate(plans.items()):
            progress = labelled(f"[{done}/{len(plans)}] {name}", shared.progress)
            found[name] = _optimize_one(originals[name], folder / name, replace(options, progress=progress))
        return found
    largest_first = sorted(plans, key=lambda name: -originals[name].stat().st_size)
    tasks = {
        name: functools.partial(_optimize_one, originals[name], folder / name, replace(plans[name], progress=notify))
        for name in largest_first
    }
    outcomes = {}
    for name, outcome in run_jobs(tasks, shared.jobs, "The optimization", None, shared.progress).items():
        if isinstance(outcome, BackendUnavailableError):
            raise outcome
        outcomes[name] = _Outcome(plans[name], None, str(outcome)) if isinstance(outcome, Exception) else outcome
    return outcomes


def _optimize_one(model: Path, output: Path, options: Options) -> _Outcome:
    """If the lower precision fails, the model is optimized without it."""
    output.parent.mkdir(parents=True, exist_ok=True)
    graph.remove(output)
    try:
        result = optimize_model(model, output, options, may_stop_early=False)
        return _Outcome(replace(options, progress=None), _saved_at(result, output))
    except BackendUnavailableError:
        raise
    except Exception as error:  # a fault in one model must not cost the others
        cause = str(error) if isinstance(error, OnnxoptError) else f"{type(error).__name__}: {error}"
        failure = " ".join(cause.splitlines())
    if options.precision == "fp32":
        return _Outcome(replace(options, progress=None), None, failure)
    return _optimize_one(model, output, exact(options))._replace(failure=failure)


def _saved_at(result: OptimizeResult, file: Path) -> OptimizeResult:
    """The result reads its model from that file when it is asked for it, and holds nothing in memory."""
    return replace(result, output=file, _convert=functools.partial(onnx.load, file))


def _carry_over(members: Sequence[Member], outcomes: Mapping[str, _Outcome], folder: Path) -> None:
    """Copy those of the models that have no result."""
    for member in members:
        if member.name not in outcomes or not outcomes[member.name].result:
            _copy_unchanged(member, folder / member.name)


def _copy_unchanged(member: Member, destination: Path) -> None:
    data = {file: destination.parent / os.path.relpath(file, member.path.parent) for file in member.data_files}
    if any(copy.exists() and not filecmp.cmp(file, copy, shallow=False) for file, copy in data.items()):
        graph.save(graph.load(member.path), destination)  # another model has new weights in a file of that name
        return
    data = {file: copy for file, copy in data.items() if not copy.exists()}
    for source, copy in {member.path: destination, **data}.items():
        copy_file(source, copy)


def _merged_parts(members: Sequence[Member], folder: Path) -> list[str]:
    """transformers.js reads NAME_data, NAME_data_1 and so on, and its configuration says how many there are."""
    warnings = []
    for member in members:
        second_part = f"{member.path.name}_data_1"
        had_parts = any(file.name == second_part for file in member.data_files)
        if had_parts and not (folder / member.name).with_name(second_part).exists():
            warnings.append(
                f"{member.name} now has its weights in one file, and had {len(member.data_files)}. "
                "For transformers.js, set use_external_data_format in config.json to 1 for this model."
            )
    return warnings


def _attempts(outcomes: Mapping[str, _Outcome]) -> dict[str, Attempt]:
    return {name: Attempt(each.options, each.result) for name, each in outcomes.items() if each.result}


def _model_result(
    member: Member, outcome: _Outcome | None, output: Path, asked: Options
) -> ModelResult[OptimizeResult]:
    if outcome is None or outcome.result is None:
        return member.with_result(None, outcome.failure if outcome else member.problem or NO_SAMPLES)
    problem = outcome.failure
    if not problem and outcome.options.precision != asked.precision:
        problem = OUTSIDE_METRIC
    return member.with_result(_saved_at(outcome.result, output / member.name), problem)


def _timed(result: OptimizeResult | None) -> Timed:
    """A model with no result was copied unchanged."""
    return Timed(result.gain.before_ms, result.gain.speedup) if result else Timed(speedup=1.0)


def _warnings(models: Sequence[ModelResult[OptimizeResult]]) -> list[str]:
    found = []
    for model in models:
        if model.failed:
            outcome = "stays in its own precision" if model.result else "was copied unchanged"
            found.append(f"{model.name} {outcome}. {model.problem}")
    return found + merged_warnings({model.name: model.result.warnings for model in models if model.result})
