"""`inspect`, `compare`, `bench` and `build` on a folder. Each takes the keywords that it takes for one model."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from onnxopt.commands.folders.listing import Listing, Models, is_folder, list_models
from onnxopt.commands.folders.members import Member, members_of
from onnxopt.commands.folders.output import staged
from onnxopt.commands.folders.results import (
    NO_SAMPLES,
    FolderResult,
    ModelResult,
    Timed,
    merged_warnings,
    overall_speedup,
)
from onnxopt.errors import BackendUnavailableError, InputError, OnnxoptError
from onnxopt.options import StrPath
from onnxopt.runtime.isolation import labelled

if TYPE_CHECKING:
    from onnxopt.commands.bench.results import BenchResult
    from onnxopt.commands.compare.run import CompareResult
    from onnxopt.commands.inspect import InspectResult
    from onnxopt.targets.tensorrt.build import BuildResult


class _Result(Protocol):
    @property
    def warnings(self) -> Sequence[str]: ...


R = TypeVar("R", bound=_Result)


def inspect_folder(models: Models, **arguments: Any) -> FolderResult[InspectResult]:
    """Describe each model of a folder, or each of several files."""
    from onnxopt.commands.inspect import inspect

    return _for_each(list_models(models), arguments, lambda member: inspect(member.path, **member.arguments))


def compare_folders(first: StrPath, second: StrPath, **arguments: Any) -> FolderResult[CompareResult]:
    """Compare each model of the first folder with the one of the same name in the second.

    A model that has none of the given samples is compared on generated ones.
    """
    from onnxopt.commands.compare.run import compare

    def compare_one(member: Member) -> CompareResult:
        return compare(member.path, _counterpart(member, second), **_saving_apart(member))

    _require_folders(first, second)
    listing = list_models(first, ignored=[Path(second)])
    return replace(_for_each(listing, arguments, compare_one), output=Path(second))


def bench_folders(first: StrPath, second: StrPath | None = None, **arguments: Any) -> FolderResult[BenchResult]:
    """Time each model of the first folder against its namesake in the second, or else against its optimized form.

    A model that has none of the given samples is left out.
    """
    from onnxopt.commands.bench.run import bench

    other_folders = [] if second is None else [Path(second)]

    def bench_one(member: Member) -> BenchResult:
        others = [_counterpart(member, folder) for folder in other_folders]
        return bench([member.path, *others], **member.arguments)

    _require_folders(first, *other_folders)
    result = _for_each(list_models(first, ignored=other_folders), arguments, bench_one, needs_samples=True)
    speedup = overall_speedup(result.models, _timed)
    return replace(result, output=None if second is None else Path(second), speedup=speedup)


def _timed(result: BenchResult | None) -> Timed:
    return Timed(result.overall.before_ms, result.overall.speedup) if result and result.overall else Timed()


def build_folder(models: Models, output: StrPath, **arguments: Any) -> FolderResult[BuildResult]:
    """Build an engine NAME.engine in the folder `output` for each model, with the range of that model's samples.

    A model that has none of the given samples is left out.
    """
    from onnxopt.commands.build import build

    listing = list_models(models)
    engines = {name: str(PurePosixPath(name).with_suffix(".engine")) for name in listing.models}
    with staged(Path(output), engines.values()) as folder:

        def build_one(member: Member) -> BuildResult:
            engine = folder / engines[member.name]
            engine.parent.mkdir(parents=True, exist_ok=True)
            built = build(member.path, engine, **_saving_apart(member))
            return replace(built, engine=built.engine and Path(output, engines[member.name]))

        return replace(_for_each(listing, arguments, build_one, needs_samples=True), output=Path(output))


def _saving_apart(member: Member) -> dict[str, Any]:
    """The model's arguments, in which `save` is a subfolder of its own."""
    own = dict(member.arguments)
    if own.get("save"):
        own["save"] = Path(own["save"], PurePosixPath(member.name).with_suffix(""))
    return own


def _require_folders(*paths: StrPath) -> None:
    for path in paths:
        if not is_folder(path):
            raise InputError(f"{path} is not a folder of models. Give only folders, or only files.")


def _counterpart(member: Member, folder: StrPath) -> Path:
    path = Path(folder, member.name)
    if not path.is_file():
        raise InputError(f"{folder} has no model of this name.")
    return path


def _for_each(
    listing: Listing, arguments: Mapping[str, Any], work: Callable[[Member], R], *, needs_samples: bool = False
) -> FolderResult[R]:
    """A model that fails has its error as its problem, and the others go on."""
    started = time.perf_counter()
    members = members_of(listing, arguments)
    results: list[ModelResult[R]] = []
    for done, member in enumerate(members):
        if member.problem or (needs_samples and member.lacks_samples):
            results.append(member.with_result(None, member.problem or NO_SAMPLES))
            continue
        progress = labelled(f"[{done}/{len(members)}] {member.name}", arguments.get("progress"))
        try:
            results.append(
                member.with_result(work(replace(member, arguments={**member.arguments, "progress": progress})))
            )
        except BackendUnavailableError:
            raise
        except OnnxoptError as error:
            results.append(member.with_result(None, " ".join(str(error).splitlines())))
    warnings = merged_warnings({each.name: each.result.warnings for each in results if each.result})
    return FolderResult(input=listing.root, models=results, warnings=warnings, seconds=time.perf_counter() - started)
