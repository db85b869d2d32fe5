"""Rewrite a model, verify the result, and save it."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from onnxopt import graph
from onnxopt.errors import InputError, OnnxoptError
from onnxopt.passes import pipeline
from onnxopt.passes.catalog import PASSES
from onnxopt.runtime import ort
from onnxopt.runtime.comparison import Tolerance
from onnxopt.runtime.feed_files import Inputs, read_feeds
from onnxopt.runtime.feeds import check_feed, resolve_sizes, sizes_of, symbols_of
from onnxopt.runtime.interface import input_specs, precision_of
from onnxopt.runtime.isolation import Progress
from onnxopt.runtime.recording import Recipe, ort_child
from onnxopt.workflows import precision as mixed
from onnxopt.workflows.interface import Changes, declare_output_sizes, fix_sizes
from onnxopt.workflows.plugins import Plugin, apply_plugin, load_plugin
from onnxopt.workflows.recovery import DroppedPass, PassError, without_faults
from onnxopt.workflows.sources import ModelLike, Source, source_of
from onnxopt.workflows.summary import Summary, summarize
from onnxopt.workflows.verification import MismatchError, Verification, Verifier


@dataclass(frozen=True)
class PassReport:
    name: str
    rewrites: int
    estimated_cpu_ms: float = 0.0
    """The time that the cost model expects it to save in ONNX Runtime. It is no measurement."""
    moved_bytes: int = 0
    """By how much it lowered what shuffles copy."""


@dataclass(frozen=True, kw_only=True)
class OptimizeResult:
    input: Path | None
    output: Path | None
    target: str
    before: Summary
    after: Summary
    passes: tuple[PassReport, ...]
    dropped: tuple[DroppedPass, ...]
    verification: Verification
    """Of the passes, which are exact. What a lower precision then costs is in `precision`."""
    precision: mixed.Conversion | None
    warnings: tuple[str, ...]
    seconds: float
    _convert: Callable[[], Any] = field(repr=False, compare=False)

    @property
    def verified(self) -> bool:
        return not self.verification.reason

    @functools.cached_property
    def model(self) -> Any:
        """The optimized model, in the form in which the original came; a ModelProto for a path."""
        return self._convert()


def optimize(
    model: ModelLike,
    output: str | os.PathLike[str] | None = None,
    *,
    target: str = "portable",
    passes: Sequence[str] | None = None,
    skip: Sequence[str] = (),
    plugins: Sequence[str | Callable[[Any], Any]] = (),
    opset: int | None = None,
    inputs: Inputs = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    dims: Mapping[str, int] | None = None,
    fix_shapes: bool = False,
    freeze_defaults: bool = False,
    set_inputs: Mapping[str, Any] | None = None,
    outputs: Sequence[str] = (),
    io_layouts: Mapping[str, str | Sequence[int]] | None = None,
    precision: str = "fp32",
    max_error: float | None = None,
    convert_io: bool = False,
    verify: bool = True,
    recover: bool = True,
    rtol: float | None = None,
    atol: float | None = None,
    custom_op_libs: Sequence[str | os.PathLike[str]] = (),
    progress: Progress | None = None,
) -> OptimizeResult:
    """Optimize a path, a ModelProto, an onnx-ir model or a GraphSurgeon graph, which stays as it is.

    The result is saved if `output` is given. Each argument is the flag of that name in `onnxopt optimize`. With
    `recover=False`, a wrong result raises OnnxoptError instead of being redone without the pass at fault.
    """
    started = time.perf_counter()
    source, destination = source_of(model), None if output is None else Path(output)
    plan = pipeline.Plan(target, None if passes is None else tuple(passes), tuple(skip))
    request = mixed.Request(precision, max_error, convert_io)
    original = source.open()
    before = summarize(original)
    changes = Changes(freeze_defaults, set_inputs or {}, outputs, io_layouts or {})
    changes, recipe, sizes = prepare(original, changes, inputs, shapes or {}, dims or {}, fix_shapes)
    _require_usable(destination, custom_op_libs)
    recipe = dataclasses.replace(recipe, custom_op_libs=[Path(path) for path in custom_op_libs])
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="onnxopt-")))
        job = _Job(source, changes, opset, [load_plugin(plugin) for plugin in plugins], [original], progress)
        plan = dataclasses.replace(plan, sizes=sizes)
        if verify:
            if (reference := source.path) is None or changes:
                graph.save(original, reference := scratch / "original.onnx")
            job.verifier = Verifier(stack.enter_context(ort_child()), reference, recipe, progress)
            job.tolerance = Tolerance(rtol, atol, precision_of(original))
        names = [*(plugin.name for plugin in job.plugins), *filter(plan.selects, PASSES)]
        trial = functools.partial(job.attempt, plan, scratch / "trial.onnx" if verify else None)
        final = functools.partial(job.attempt, plan, destination) if destination and not request else trial
        (optimized, outcome, verification), dropped = (
            without_faults(names, final, trial) if recover else (final(names), [])
        )
    warnings = [f"The pass {d.name!r} was left out, because with it {d.reason.rstrip('.')}." for d in dropped]
    warnings += [f"Not verified: {verification.reason}"] * bool(verify and verification.reason)
    conversion = mixed.convert(optimized, request, recipe, warnings, progress) if request else None
    if conversion and destination:
        graph.save(optimized, destination)
    result = OptimizeResult(
        input=source.path,
        output=destination,
        target=target,
        before=before,
        after=summarize(optimized),
        passes=_pass_reports(outcome),
        dropped=tuple(dropped),
        verification=verification,
        precision=conversion,
        warnings=(*outcome.warnings, *warnings),
        seconds=time.perf_counter() - started,
        _convert=lambda: source.same_kind(graph.to_proto(optimized)),
    )
    if not (source.path and destination):  # only files are sure to stay as they are
        _ = result.model
    return result


def prepare(
    model: graph.Model,
    changes: Changes,
    inputs: Inputs,
    shapes: Mapping[str, Sequence[int]],
    dims: Mapping[str, int],
    fix_shapes: bool,
) -> tuple[Changes, Recipe, dict[str, int]]:
    """Change the interface, and work out how to feed the model and which sizes to plan for."""
    original = input_specs(model)
    specs = input_specs(changes.apply(model)) if changes else original
    feeds = [check_feed(specs, changes.adapt_feed(feed, original, specs)) for feed in read_feeds(inputs, original)]
    asked = resolve_sizes(specs, changes.adapt_shapes(shapes, original), dims)
    sizes = {**(sizes_of(specs, feeds[0]) if feeds else {}), **asked}
    if not fix_shapes or not symbols_of(specs):
        return changes, Recipe(specs, feeds, asked), sizes
    if not sizes:
        raise InputError("--fix-shapes has no sizes to write. Give them with --shape, --dim or --inputs.")
    fix_sizes(model.graph, sizes)
    specs = input_specs(model)
    return dataclasses.replace(changes, fixed_sizes=sizes), Recipe(specs, [check_feed(specs, f) for f in feeds]), sizes


def _require_usable(output: Path | None, libraries: Sequence[str | os.PathLike[str]]) -> None:
    """Fail before the work rather than after it."""
    if output and not (output.parent.is_dir() and os.access(output.parent, os.W_OK)):
        raise InputError(f"Cannot write {output}: its folder is missing or read-only. Choose another place.")
    for library in libraries:
        if not Path(library).is_file():
            raise InputError(f"The operator library {library} does not exist. Check the path.")


@dataclass
class _Job:
    """Optimizes one model, as often as tuning or the search for a fault needs."""

    source: Source
    changes: Changes
    opset: int | None
    plugins: Sequence[Plugin]
    unused: list[graph.Model]
    """A copy with the changes made, which saves the first attempt from reading the model again."""
    progress: Progress | None
    verifier: Verifier | None = None
    tolerance: Tolerance = field(default_factory=Tolerance)

    def rewrite(self, plan: pipeline.Plan, names: Sequence[str]) -> tuple[graph.Model, pipeline.Outcome]:
        """The model after those of the plugins and of the plan's passes that are named."""
        model = self.unused.pop() if self.unused else self.changes.apply(self.source.open())
        if self.opset is not None:
            from onnxopt.workflows.opset import convert

            model = convert(model, self.opset)
        plugins = [plugin for plugin in self.plugins if plugin.name in names]
        model = functools.reduce(apply_plugin, plugins, model)
        plan = dataclasses.replace(plan, skip=(*plan.skip, *(name for name in PASSES if name not in names)))
        try:
            outcome = pipeline.run(model, plan, ort.evaluate, self.progress)
        except (OnnxoptError, MemoryError):
            raise
        except Exception as error:
            raise PassError(f"onnxopt fails with {type(error).__name__}: {error}") from error
        outcome.rewrites.update(plugin.name for plugin in plugins)
        if self.changes.fixed_sizes:
            declare_output_sizes(model.graph)
        return model, outcome

    def attempt(
        self, plan: pipeline.Plan, path: Path | None, names: Sequence[str]
    ) -> tuple[graph.Model, pipeline.Outcome, Verification]:
        """Rewrite and save. A wrong result raises PassError, and replaces no file."""
        model, outcome = self.rewrite(plan, names)
        verification = Verification("verification was turned off.")

        def check(staged: Path) -> None:
            nonlocal verification
            if self.verifier:
                verification = self.verifier.check(staged, self.tolerance)

        try:
            if path:
                graph.save(model, path, check=check)
        except MismatchError as error:
            raise PassError(str(error), list(outcome.rewrites)) from error
        return model, outcome, verification


def _pass_reports(outcome: pipeline.Outcome) -> tuple[PassReport, ...]:
    gains = {name: (gain.cpu_ns / 1e6, gain.moved) for name, gain in outcome.gains.items()}
    return tuple(PassReport(name, count, *gains.get(name, ())) for name, count in outcome.rewrites.items() if count)
