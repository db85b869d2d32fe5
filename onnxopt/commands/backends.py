"""The runtimes that models are timed on. Each knows whether it works here, and how to get a model ready for it."""

from __future__ import annotations

import abc
import functools
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import onnx.parser

from onnxopt.arguments import unknown_name
from onnxopt.data.generator import HANG_SECONDS
from onnxopt.errors import BackendUnavailableError
from onnxopt.runtime import chain, loaders
from onnxopt.runtime.comparison import Precision
from onnxopt.runtime.contest import Loader
from onnxopt.runtime.gpu import driver, session
from onnxopt.runtime.isolation import Child, Progress
from onnxopt.runtime.ort import OrtRunner
from onnxopt.runtime.runner import RunError
from onnxopt.runtime.settings import Settings
from onnxopt.runtime.timing import Schedule
from onnxopt.targets.tensorrt.build import BuildResult, build_file
from onnxopt.targets.tensorrt.runtime.edition import require_gpu
from onnxopt.targets.tensorrt.runtime.loading import EngineFile
from onnxopt.targets.tensorrt.runtime.options import Profile
from onnxopt.targets.tensorrt.runtime.runner import chain_on_gpu, engine_on_gpu

GPU_WARM_UP_SECONDS = 0.2  # an idle GPU lowers its clocks
_PROBE = '<ir_version: 8, opset_import: ["" : 17]> probe (float x) => (float y) { y = Neg (x) }'


@dataclass(frozen=True)
class Prepared:
    """A way to load the model, or the `problem` why there is none. TensorRT may well build what it cannot run."""

    loader: Loader | None = None
    problem: str | None = None
    build: BuildResult | None = None
    kernels: int | None = None


@dataclass(frozen=True)
class Staging:
    """What it takes to get models ready."""

    settings: Settings
    profile: Profile
    folder: Path | None
    """Where to keep an engine. None if it will not be run, so that only its kernels are wanted."""
    progress: Progress | None = None


class Backend(abc.ABC):
    name: ClassVar[str]
    library: ClassVar[str] = "ONNX Runtime"
    on_gpu: ClassVar[bool] = True
    profiling_environment: ClassVar[Mapping[str, str]] = {}

    @abc.abstractmethod
    def obstacle(self, device: int = 0) -> str | None:
        """Why it cannot run anything here, if so."""

    @abc.abstractmethod
    def prepare(self, model: Path, staging: Staging) -> Prepared:
        """For an ONNX file, or the folder of a chain."""

    @property
    def rounding(self) -> Precision:
        """The finest agreement that can be expected of it."""
        return "tf32" if self.on_gpu else "fp64"

    def child(self, *, profiling: bool = False) -> Child:
        """Each backend runs in a process of its own, so that none inherits another's GPU memory or errors."""
        return Child(self.library, timeout=HANG_SECONDS, environment=self.profiling_environment if profiling else {})

    def schedule(self, seconds: float, warm_up_ms: float | None = None, iterations: int = 0) -> Schedule:
        usual = GPU_WARM_UP_SECONDS if self.on_gpu else 0.0
        return Schedule(seconds, usual if warm_up_ms is None else warm_up_ms / 1e3, iterations)


class _OrtCpu(Backend):
    name, on_gpu = "ort-cpu", False

    def obstacle(self, device: int = 0) -> None:
        return None

    def prepare(self, model: Path, staging: Staging) -> Prepared:
        settings = staging.settings
        load_model = functools.partial(OrtRunner, threads=settings.threads, custom_op_libs=settings.custom_op_libs)
        return Prepared(functools.partial(chain.open_runner, model, load_model))


class _OrtCuda(Backend):
    name, profiling_environment = "ort-cuda", session.BLOCKING_LAUNCHES

    def obstacle(self, device: int = 0) -> str | None:
        if isinstance(gpu := driver.find_gpu(device), str):
            return f"ONNX Runtime cannot use CUDA here: {gpu}."
        try:
            with self.child() as child:
                child.call(session.require_cuda, onnx.parser.parse_model(_PROBE).SerializeToString(), device)
        except (BackendUnavailableError, RunError) as error:
            return str(error)
        return None

    def prepare(self, model: Path, staging: Staging) -> Prepared:
        return Prepared(functools.partial(loaders.on_cuda, model, staging.settings))


class _TensorRt(Backend):
    name, library = "tensorrt", "TensorRT"

    def obstacle(self, device: int = 0) -> str | None:
        try:
            require_gpu(device)
        except BackendUnavailableError as error:
            return str(error)
        return None

    def prepare(self, model: Path, staging: Staging) -> Prepared:
        settings = staging.settings
        if chain.is_chain(model):  # it brings its own engines
            kernels = sum(link.kernels or 0 for link in chain.read_manifest(model).pieces)
            return Prepared(functools.partial(chain_on_gpu, model, settings), kernels=kernels or None)
        engine = staging.folder / "model.engine" if staging.folder else None
        try:
            build = build_file(model, [staging.profile], settings.engine, engine, staging.progress)
        except BackendUnavailableError as error:
            return Prepared(problem=str(error))
        loader = self.saved(EngineFile(engine, model), settings).loader if engine and build.built else None
        return Prepared(loader, build.error, build, build.kernels)

    def saved(self, engine: EngineFile, settings: Settings) -> Prepared:
        return Prepared(functools.partial(engine_on_gpu, engine, settings))


ORT_CPU, ORT_CUDA, TENSORRT = _OrtCpu(), _OrtCuda(), _TensorRt()
BACKENDS: tuple[Backend, ...] = (ORT_CPU, ORT_CUDA, TENSORRT)


def backend_named(name: str) -> Backend:
    for backend in BACKENDS:
        if backend.name == name:
            return backend
    raise unknown_name("backend", name, (backend.name for backend in BACKENDS))
