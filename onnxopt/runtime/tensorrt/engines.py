"""Gets a model's engine: from the cache, or from a builder in a child process."""

from __future__ import annotations

import dataclasses
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from onnxopt.errors import BackendUnavailableError
from onnxopt.graph import atomic_write, load
from onnxopt.runtime.isolation import Child, Progress
from onnxopt.runtime.tensorrt import builder, cache
from onnxopt.runtime.tensorrt.edition import Edition, Gpu, find_edition, find_gpu
from onnxopt.runtime.tensorrt.kernels import Listing, read_layers
from onnxopt.runtime.tensorrt.options import EngineOptions, Profile

DEFAULT_CAPABILITY = 89


@dataclass(frozen=True)
class Engine:
    edition: Edition
    capability: int
    size: int
    seconds: float
    cached: bool
    listing: Listing | None
    """None where TensorRT's description of the layers was not recognized."""


def _capability(edition: Edition, gpu: Gpu | None, wanted: int | None) -> int:
    if gpu and not edition.rtx and wanted not in (None, gpu.capability):
        raise BackendUnavailableError(
            f"{edition} builds only for the GPU that is present, whose compute capability is {gpu.capability}."
        )
    return wanted or (gpu.capability if gpu else DEFAULT_CAPABILITY)


def build_engine(
    model: Path,
    profile: Profile,
    options: EngineOptions,
    destination: Path | None = None,
    progress: Progress | None = None,
) -> Engine:
    """Build a model, and write its engine if there is a destination.

    Raises BackendUnavailableError without TensorRT, and RunError if it refuses the model, crashes or hangs.
    """
    start, edition = time.perf_counter(), find_edition()
    gpu = found if isinstance(found := find_gpu(), Gpu) else None
    capability = _capability(edition, gpu, options.compute_capability)
    settings = {
        "tensorrt": str(edition),
        "device": [capability, gpu and gpu.name],
        "profile": dataclasses.asdict(profile),
        "options": [options.workspace_mb, options.optimization_level, options.tf32],
    }
    files = [model, *load(model).data_files, *map(Path, options.plugins)]
    key = cache.key(files, settings) if options.cache else None
    with tempfile.TemporaryDirectory(prefix="onnxopt-") as scratch:
        if hit := key and cache.fetch(key):
            file, layers = hit
        else:
            file = Path(scratch, "engine")
            with Child("TensorRT's builder", timeout=options.timeout_s) as child:
                job = edition, model, file, profile, options, capability if edition.rtx else None
                built = child.call(builder.build, *job, progress=progress)
            layers = built.layers
            if key:
                cache.store(key, file, layers)
            if options.timing_cache and built.timing_cache:
                with atomic_write(Path(options.timing_cache)) as stream:
                    stream.write(built.timing_cache)
        if destination:
            cache.copy(file, destination)
        seconds = time.perf_counter() - start
        return Engine(edition, capability, file.stat().st_size, seconds, bool(hit), read_layers(layers))
