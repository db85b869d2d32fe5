"""Getting a model ready to run on a backend."""

from __future__ import annotations

import functools
import os
import platform
import re
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path

import onnx.parser

from onnxopt.errors import BackendUnavailableError
from onnxopt.runtime import chain, ort
from onnxopt.runtime.contest import Loader
from onnxopt.runtime.isolation import Child, ChildDiedError, Progress
from onnxopt.runtime.runner import Feed
from onnxopt.runtime.tensorrt import profiles
from onnxopt.runtime.tensorrt.edition import Gpu, find_edition, find_gpu
from onnxopt.runtime.tensorrt.options import EngineOptions
from onnxopt.runtime.tensorrt.runner import EngineRunner, require_gpu
from onnxopt.workflows.build import BuildResult, build_file

BACKENDS = ("ort-cpu", "ort-cuda", "tensorrt")
_PROBE = '<ir_version: 8, opset_import: ["" : 17]> probe (float x) => (float y) { y = Neg (x) }'


@dataclass(frozen=True)
class Settings:
    threads: int = 1
    cuda_graph: bool = False
    custom_op_libs: tuple[Path, ...] = ()
    engine: EngineOptions = field(default_factory=EngineOptions)


@dataclass(frozen=True)
class Prepared:
    """A way to load the model, or the `problem` why there is none. TensorRT may well build what it cannot run."""

    loader: Loader | None = None
    problem: str | None = None
    build: BuildResult | None = None
    kernels: int | None = None


def unavailability(backend: str, child: Child) -> str | None:
    """Why a backend cannot run anything here, if so."""
    try:
        if backend == "tensorrt":
            require_gpu()
        elif backend == "ort-cuda":
            child.call(ort.require_cuda, onnx.parser.parse_model(_PROBE).SerializeToString())
    except (BackendUnavailableError, ChildDiedError) as error:
        return str(error)
    return None


def prepare(
    model: Path, backend: str, feed: Feed, settings: Settings, engine: Path | None, progress: Progress | None = None
) -> Prepared:
    """TensorRT builds for the feed's shapes, and keeps the result at `engine` if it is to be run."""
    threads, cuda, libraries = settings.threads, backend == "ort-cuda", settings.custom_op_libs
    load_model = functools.partial(ort.OrtRunner, threads=threads, cuda=cuda, custom_op_libs=libraries)
    load_engine = functools.partial(EngineRunner, cuda_graph=settings.cuda_graph, plugins=settings.engine.plugins)
    if backend != "tensorrt":
        return Prepared(functools.partial(chain.open_runner, model, load_model))
    if chain.is_chain(model):  # it brings its own engines
        kernels = sum(link.kernels or 0 for link in chain.read_manifest(model).pieces)
        return Prepared(functools.partial(chain.ChainRunner, model, load_model, load_engine), kernels=kernels or None)
    try:
        build = build_file(model, profiles.covering([feed]), settings.engine, engine, progress)
    except BackendUnavailableError as error:
        return Prepared(problem=str(error))
    if not build.built or not engine:
        return Prepared(problem=build.error, build=build, kernels=build.kernels)
    return Prepared(functools.partial(load_engine, engine), build=build, kernels=build.kernels)


def environment() -> dict[str, str | int | None]:
    """What timings depend on."""
    gpu = find_gpu()
    try:
        tensorrt = str(find_edition())
    except BackendUnavailableError:
        tensorrt = None
    return {
        "cpu": _processor(),
        "cores": os.cpu_count(),
        "gpu": gpu.name if isinstance(gpu, Gpu) else None,
        "platform": platform.platform(),
        "python": platform.python_version(),
        "onnxopt": _version("onnxopt"),
        "onnxruntime": _version("onnxruntime-gpu") or _version("onnxruntime"),
        "tensorrt": tensorrt,
    }


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    named = re.search(r"^model name\s*: (.+)", info.read_text(), re.MULTILINE) if info.exists() else None
    return named[1] if named else platform.processor() or platform.machine()


def _version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None
