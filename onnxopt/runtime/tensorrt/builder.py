"""The one adapter for the builders of TensorRT 10, 11 and RTX. It runs in a child process."""

from __future__ import annotations

import ctypes
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnxopt.errors import BackendUnavailableError, InputError
from onnxopt.runtime.isolation import notify
from onnxopt.runtime.runner import RunError
from onnxopt.runtime.tensorrt.edition import Edition
from onnxopt.runtime.tensorrt.kernels import layer_lines
from onnxopt.runtime.tensorrt.options import EngineOptions, Profile

_BAR_WIDTH = 20
_CLUTTER = re.compile(r"\[\w+\.(cpp|h):[^\]]*\] |Error Code \d+: | In \w+ at /\S+?:\d+")
_NO_DRIVER = "CUDA driver version is insufficient"  # RTX says so in passing, though it needs no driver to build


class BuildError(RunError):
    """TensorRT refused a model. If it blamed a node, these are its name, its operator and its place in its graph."""

    node, op, index = "", "", -1


@dataclass(frozen=True)
class Built:
    layers: list[str]
    timing_cache: bytes | None


def recorder(trt: Any) -> Any:
    """A logger that keeps the errors and the layers' descriptions."""

    class Recorder(trt.ILogger):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.errors: list[str] = []
            self.layers: list[str] = []

        def log(self, severity: Any, message: str) -> None:
            if severity in (trt.ILogger.ERROR, trt.ILogger.INTERNAL_ERROR):
                self.errors.append(message)
            self.layers += layer_lines(message)

    return Recorder()


def _monitor(trt: Any) -> Any:
    class Monitor(trt.IProgressMonitor):  # type: ignore[misc]
        """Each phase fills the current step of its parent, which makes one bar of them all."""

        def __init__(self) -> None:
            super().__init__()
            self.phases: dict[str | None, list[float]] = {None: [0, 1]}  # where the current step starts, and its width
            self.done = 0.0

        def phase_start(self, name: str, parent: str | None, steps: int) -> None:
            start, width = self.phases.get(parent, (self.done, 0))
            self.phases[name] = [start, width / max(steps, 1)]

        def step_complete(self, name: str, step: int) -> bool:
            phase = self.phases.setdefault(name, [self.done, 0])
            phase[0] += phase[1]
            self.done = min(max(self.done, phase[0]), 1)
            notify(f"Building the engine [{'#' * round(self.done * _BAR_WIDTH):-<{_BAR_WIDTH}}] {name}")
            return True

        def phase_finish(self, name: str) -> None:
            self.phases.pop(name, None)

    return Monitor()


def gist(message: str) -> str:
    """TensorRT's message on one line, without its codes and source locations."""
    lines = [line for line in message.splitlines() if _NO_DRIVER not in line] or message.splitlines()
    return _CLUTTER.sub("", " ".join(" ".join(lines).split()))[:400]


def load_plugins(trt: Any, logger: Any, plugins: tuple[Path, ...]) -> None:
    """A library registers its plugins either as it loads or through its `getCreators`."""
    trt.init_libnvinfer_plugins(logger, "")
    for plugin in plugins:
        path = str(Path(plugin).resolve())
        try:
            library = ctypes.CDLL(path, ctypes.RTLD_GLOBAL)
        except OSError as error:
            raise InputError(f"Cannot load the plugin library {plugin}: {error}.") from error
        if hasattr(library, "getCreators") or hasattr(library, "getPluginCreators"):
            trt.get_plugin_registry().load_library(path)


def _parse(parser: Any, model: Path) -> None:
    notify("Parsing the model")
    if parser.parse_from_file(str(model)):
        return
    first = parser.get_error(0) if parser.num_errors else None
    node, op, cause = (first.node_name(), first.node_operator(), gist(first.desc())) if first else ("", "", "")
    where = f"the {op} node{f' {node!r}' if node else ''}" if op else "the model"
    error = BuildError(f"TensorRT cannot parse {where}" + (f": {cause}" if cause not in ("", "false") else "."))
    error.node, error.op, error.index = node, op, first.node() if first else -1
    raise error


def _add_profile(builder: Any, network: Any, config: Any, wanted: Profile) -> None:
    profile = builder.create_optimization_profile()
    for tensor in map(network.get_input, range(network.num_inputs)):
        name = tensor.name
        if name not in wanted.shapes or (tensor.is_shape_tensor and name not in wanted.values):
            raise InputError(f"TensorRT needs an example of the input {name!r}. Give one with --inputs.")
        try:
            if tensor.is_shape_tensor:
                profile.set_shape_input(name, *map(list, wanted.values[name]))
            profile.set_shape(name, *wanted.shapes[name])
        except (RuntimeError, TypeError, ValueError) as error:
            raise BuildError(f"TensorRT does not accept the sizes of the input {name!r}: {gist(str(error))}") from error
    config.add_optimization_profile(profile)


def configure(trt: Any, config: Any, options: EngineOptions, capability: int | None) -> None:
    """`capability` is None for the GPU that is present."""
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
    (config.set_flag if options.tf32 else config.clear_flag)(trt.BuilderFlag.TF32)
    if options.workspace_mb is not None:
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, options.workspace_mb << 20)
    if options.optimization_level is not None:
        config.builder_optimization_level = options.optimization_level
    if capability is not None:
        known = sorted(int(name[2:]) for name in trt.ComputeCapability.__members__ if name.startswith("SM"))
        if capability not in known:
            raise BackendUnavailableError(
                f"TensorRT-RTX builds for the compute capabilities {', '.join(map(str, known))}, and not {capability}. "
                "Choose one of those, or install classic TensorRT, with onnxopt's tensorrt extra."
            )
        config.num_compute_capabilities = 1
        config.set_compute_capability(getattr(trt.ComputeCapability, f"SM{capability}"), 0)


def build(
    edition: Edition, model: Path, engine: Path, profile: Profile, options: EngineOptions, capability: int | None
) -> Built:
    """Write the strongly typed engine of a model."""
    notify(f"Loading {edition}")
    trt = edition.load()
    logger, monitor = recorder(trt), _monitor(trt)
    load_plugins(trt, logger, options.plugins)
    try:
        builder = trt.Builder(logger)
    except TypeError as error:  # this is how the bindings report a builder that could not be made
        raise BackendUnavailableError(f"{edition} does not start: {gist(' '.join(logger.errors))}") from error
    opts_in = not edition.rtx and edition.major == 10  # the others are strongly typed regardless
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED) if opts_in else 0)
    config, parser = builder.create_builder_config(), trt.OnnxParser(network, logger)
    configure(trt, config, options, capability)
    _parse(parser, model)
    _add_profile(builder, network, config, profile)
    config.progress_monitor = monitor
    timings = None
    if options.timing_cache and not edition.rtx:
        known = Path(options.timing_cache).read_bytes() if Path(options.timing_cache).is_file() else b""
        config.set_timing_cache(timings := config.create_timing_cache(known), False)
    if (plan := builder.build_serialized_network(network, config)) is None:
        cause = min(logger.errors, key=lambda error: _NO_DRIVER in error, default="it gave no reason")
        raise BuildError(f"TensorRT cannot build the model: {gist(cause)}")
    try:
        engine.write_bytes(plan)
    except OSError as error:
        raise InputError(f"Cannot write {engine}: {error.strerror}. Set TMPDIR to a folder with room.") from error
    layers = logger.layers if edition.rtx else _inspect(trt, logger, plan)
    return Built(layers, None if timings is None else bytes(config.get_timing_cache().serialize()))


def _inspect(trt: Any, logger: Any, plan: Any) -> list[str]:
    """Classic TensorRT does not log what it fused, but it has a GPU, and so the inspector."""
    runtime = trt.Runtime(logger)
    if (engine := runtime.deserialize_cuda_engine(plan)) is None:
        return []
    return layer_lines(engine.create_engine_inspector().get_engine_information(trt.LayerInformationFormat.ONELINE))
