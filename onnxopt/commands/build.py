"""Builds a TensorRT engine and says what is in it, or all that stands in its way."""

from __future__ import annotations

import contextlib
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from onnxopt import data as feeds
from onnxopt.analysis.attention import attention_nodes
from onnxopt.analysis.blockers import PARTITION, Blocker, find_blockers, label
from onnxopt.analysis.shapes import Shapes
from onnxopt.commands.diagnosis import FAILING, Failure, diagnose
from onnxopt.commands.diagnosis.bisection import FailingSubgraph
from onnxopt.data.files import Inputs
from onnxopt.data.generator import InputGenerator
from onnxopt.errors import InputError
from onnxopt.graph import Model, Node, load, save
from onnxopt.precision.half import conversion as half
from onnxopt.precision.half.conversion import Conversion
from onnxopt.precision.request import Request
from onnxopt.runtime.isolation import ChildHungError, Progress
from onnxopt.runtime.runner import Feed, RunError
from onnxopt.runtime.tensorrt.builder import BuildError
from onnxopt.runtime.tensorrt.edition import Edition, find_edition
from onnxopt.runtime.tensorrt.engines import build_engine
from onnxopt.runtime.tensorrt.kernels import Kernel, Listing
from onnxopt.runtime.tensorrt.options import EngineOptions, Profile, Span
from onnxopt.runtime.tensorrt.profiles import Ranges, conflict_in, covering, read_ranges, widened
from onnxopt.session import Feeding, Session, StrPath
from onnxopt.session.sources import ModelLike


@dataclass(frozen=True)
class BuildResult:
    """An engine, or why there is none. The figures of its kernels are None where TensorRT did not list them."""

    model: Path | None
    """None for a model that was given in memory."""
    tensorrt: str
    shapes: Mapping[str, Span]
    """The least, typical and greatest shape of each input."""
    built: bool
    error: str | None = None
    blockers: Sequence[Blocker] = ()
    engine: Path | None = None
    engine_bytes: int | None = None
    compute_capability: int | None = None
    seconds: float | None = None
    cached: bool = False
    precision: Conversion | None = None
    kernels: int | None = None
    copies: int | None = None
    activation_bytes: int | None = None
    fused_attention: int | None = None
    unfused_attention: Sequence[str] = ()
    """The Softmax or Attention node of each attention that runs as several kernels."""
    branches: bool = False
    """A loop or branch is listed once however often it runs, so `kernels` is not the launches of one run."""
    layers: Sequence[Kernel] = ()
    warnings: Sequence[str] = ()
    profiles: Sequence[Mapping[str, Span]] = ()
    """The shapes of each profile. The first is `shapes`."""
    portable: bool = False
    """Whether the engine runs on other GPUs than the one of `compute_capability`, which its kernels are listed for."""
    timed_out: bool = False
    """Whether the builder was stopped because it showed no progress."""
    repairable: bool = False
    """Whether a model that does not build does once it is optimized for TensorRT. That build has been tried."""
    failing: FailingSubgraph | None = None
    """The smallest part that fails in the same way, where no known blocker explains the failure."""


def build_file(
    path: Path,
    profiles: Sequence[Profile],
    options: EngineOptions | None = None,
    output: Path | None = None,
    progress: Progress | None = None,
    *,
    ship: bool = False,
) -> BuildResult:
    """Build a model as it is. With `ship`, the output is for the user to keep and not only to be run here.

    Raises BackendUnavailableError without TensorRT. A model that does not build is a result, not an error.
    """
    options = options or EngineOptions()
    edition, model = find_edition(options.device), load(path)
    result = BuildResult(path, str(edition), profiles[0].shapes, False, profiles=[each.shapes for each in profiles])
    try:
        engine = build_engine(path, profiles, options, output, progress, ship=ship and output is not None)
    except RunError as error:
        Shapes(model)
        blockers = find_blockers(model, rtx=edition.rtx) or _blamed(model, error)
        return replace(result, error=str(error), blockers=blockers, timed_out=isinstance(error, ChildHungError))
    result = replace(
        result,
        built=True,
        engine=output,
        engine_bytes=engine.size,
        compute_capability=engine.capability,
        portable=engine.portable,
        seconds=engine.seconds,
        cached=engine.cached,
        warnings=engine.warnings,
    )
    if engine.listing is None:
        unknown = f"{edition} listed no kernels in a format that onnxopt recognizes, so they are not counted."
        return replace(result, warnings=[unknown, *result.warnings])
    return _with_kernels(result, engine.listing, model)


def _log_name(node: Node) -> str:
    return node.name or f"node_of_{label(node)}"


def _blamed(model: Model, error: RunError) -> list[Blocker]:
    """What TensorRT itself blames, where onnxopt knows of no blocker."""
    if not isinstance(error, BuildError):
        return []
    suspects = model.graph.walk() if error.node else list(model.graph.nodes)[error.index :][:1]
    nodes = (node for node in suspects if node.name == error.node and node.op.rpartition("::")[2] == error.op)
    return [Blocker(label(node), node.op, str(error), PARTITION) for node in nodes][:1]


def _with_kernels(result: BuildResult, listing: Listing, model: Model) -> BuildResult:
    labels = {_log_name(node): label(node) for node in model.graph.walk()}
    layers = [replace(k, nodes=tuple(labels[n] for n in k.nodes if n in labels)) for k in listing.kernels]
    apart = {node for kernel in layers if not kernel.attention for node in kernel.nodes}
    apart -= {node for kernel in layers if kernel.attention for node in kernel.nodes}
    sizes = [kernel.activation_bytes for kernel in layers]
    return replace(
        result,
        kernels=len(layers),
        copies=sum(kernel.copy for kernel in layers),
        activation_bytes=None if None in sizes else sum(size or 0 for size in sizes),
        fused_attention=sum(kernel.attention for kernel in layers),
        unfused_attention=[label(node) for node in attention_nodes(model) if label(node) in apart],
        branches=listing.branches,
        layers=layers,
    )


def _example_feeds(session: Session, generator: InputGenerator) -> list[Feed]:
    """The given feeds, and one at the given sizes. Sizes that are left open are solved for, and confirmed by a run."""
    if generator.given:
        return generator.with_corners([generator.first_feed(), *generator.given])
    if generator.sizes.keys() | generator.space.definitions.keys() != generator.space.roles.keys():
        with contextlib.suppress(RunError):  # the model may have TensorRT's plugins in it
            return [session.record(session.file, replace(generator, vary=False)).cases[0].feed]
    return [generator.first_feed()]


def ranges_of(session: Session) -> Ranges:
    feeding = session.feeding
    return read_ranges(session.specs, (feeding.min_shapes, feeding.shapes, feeding.max_shapes), feeding.dims)


def asked_ranges(session: Session) -> Ranges:
    """Only the ranges of --dim, for the commands in which a single size is a mere example."""
    ranged = {name: sizes for name, sizes in (session.feeding.dims or {}).items() if isinstance(sizes, Sequence)}
    return read_ranges(session.specs, (None, None, None), ranged)


def unasked_sizes(generator: InputGenerator, sizes: Mapping[str, int]) -> list[str]:
    """A warning, if an engine is built for sizes that onnxopt made up."""
    space = generator.space
    chosen = [name for name in sizes if name not in generator.sizes and name not in space.definitions]
    if not chosen or generator.given:
        return []
    least, greatest = space.span(sizes, generator.sizes)
    told = ", ".join(f"{name}={sizes[name]}" for name in chosen)
    ranges = (f"{name}={least[name]}:{sizes[name]}:{greatest[name]}" for name in chosen)
    flags = " ".join(f"--dim {shlex.quote(one)}" for one in ranges)
    return [f"TensorRT is told to accept only {told}. Give the sizes that you need, as in {flags}"]


def refuse_overwriting(output: Path, model: Model) -> None:
    if any(output.resolve() == file.resolve() for file in (model.path, *model.data_files) if file):
        raise InputError(f"{output} is a file of the model itself. Choose another output.")


def build(
    model: ModelLike,
    output: StrPath | None = None,
    *,
    inputs: Inputs = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    min_shapes: Mapping[str, Sequence[int]] | None = None,
    max_shapes: Mapping[str, Sequence[int]] | None = None,
    dims: Mapping[str, int | Sequence[int]] | None = None,
    profiles: Sequence[Mapping[str, int | Sequence[int]]] = (),
    precision: str = "fp32",
    max_error: float | None = None,
    convert_io: bool = False,
    engine_options: EngineOptions | None = None,
    save: StrPath | None = None,
    progress: Progress | None = None,
) -> BuildResult:
    """Build the engine of a model, and write it if there is an `output`.

    The engine accepts the shapes of all `inputs`, except where `shapes` (the typical ones), `min_shapes`, `max_shapes`
    or `dims` (one size, or min, opt and max) say otherwise. Each of `profiles` adds a profile that differs from that
    first one in some dimensions. If the build fails with no known blocker, the smallest subgraph that fails is kept in
    the folder `save`.
    """
    request, options = (
        Request(precision, max_error, convert_io).refuse_quantized(),
        engine_options or EngineOptions(),
    )
    feeding = Feeding(inputs=inputs, shapes=shapes, min_shapes=min_shapes, max_shapes=max_shapes, dims=dims)
    with Session(model, feeding, progress=progress) as session:
        return _build(session, None if output is None else Path(output), profiles, request, options, save)


def _build(
    session: Session,
    output: Path | None,
    further_dims: Sequence[Mapping[str, int | Sequence[int]]],
    request: Request,
    options: EngineOptions,
    failures: StrPath | None,
) -> BuildResult:
    specs, warnings = session.specs, session.warnings
    if output:
        refuse_overwriting(output, session.model)
        if not output.parent.is_dir():
            raise InputError(f"Cannot write {output}: its folder does not exist. Choose another place.")
    ranges, further = ranges_of(session), [read_ranges(specs, (None, None, None), dims) for dims in further_dims]
    edition, generator = find_edition(options.device), session.generator(ranges.typical)
    if edition.rtx and options.timing_cache:
        warnings.append(f"{edition} has no timing cache, so {options.timing_cache} is not used.")
    examples = _example_feeds(session, generator)
    warnings += unasked_sizes(generator, feeds.sizes_of(specs, examples[0]))
    first = widened(covering(examples), generator, ranges)
    profiles = [first, *(widened(first, generator, changes) for changes in further)]
    conflict = next(filter(None, (conflict_in(profile, generator) for profile in profiles)), "")
    if request:
        model, path = session.take_model(), session.new_folder() / "converted.onnx"
        conversion = half.convert(model, request, generator, session)
        save(model, path)
    else:
        conversion, path = None, session.file
    result = _refused(path, profiles, edition) or build_file(
        path, profiles, options, output, session.progress, ship=True
    )
    if conflict and not result.built and not result.blockers:
        raise InputError(f"{conflict} Give other sizes.")
    warnings += [conflict] if conflict else []
    if not result.built and not result.timed_out:
        failure = Failure(path, profiles, options, result.error or "", result.blockers)
        result = _diagnosed(result, failure, session, failures)
    return replace(result, model=session.source.path, precision=conversion, warnings=[*warnings, *result.warnings])


def _refused(path: Path, profiles: Sequence[Profile], edition: Edition) -> BuildResult | None:
    """The failure of a model whose engine would be wrong. TensorRT itself would not object."""
    Shapes(model := load(path))
    blockers = find_blockers(model, rtx=edition.rtx)
    if not any(blocker.is_silent() for blocker in blockers):
        return None
    shapes = [profile.shapes for profile in profiles]
    error = "Its engine could give an output the wrong shape."
    return BuildResult(path, str(edition), shapes[0], built=False, error=error, blockers=blockers, profiles=shapes)


def _diagnosed(result: BuildResult, failure: Failure, session: Session, folder: StrPath | None) -> BuildResult:
    scratch = session.new_folder()
    blockers, repairable, failing = diagnose(failure, scratch, session.progress)
    if failing and folder is not None:
        failing = replace(failing, saved=_keep(scratch / FAILING, Path(folder), session.model))
    return replace(result, blockers=blockers, repairable=repairable, failing=failing)


def _keep(subgraph: Path, folder: Path, original: Model) -> Path:
    refuse_overwriting(destination := folder / subgraph.name, original)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot make {folder}: {error.strerror}. Choose another place.") from error
    save(load(subgraph), destination)
    return destination
