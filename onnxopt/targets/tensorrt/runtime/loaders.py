"""Opens an engine, or a chain of engines, on a GPU. A child process calls these."""

from __future__ import annotations

import functools
from pathlib import Path

from onnxopt.runtime import chain
from onnxopt.runtime.gpu.runner import GpuRunner, HostStage, Piece, Stage
from onnxopt.runtime.gpu.values import Lane
from onnxopt.runtime.ort import OrtRunner
from onnxopt.runtime.runner import Runner
from onnxopt.runtime.settings import Settings
from onnxopt.targets.tensorrt.runtime.loading import EngineFile, LoadedEngine
from onnxopt.targets.tensorrt.runtime.runner import EngineStage


def engine_on_gpu(file: EngineFile, settings: Settings) -> Runner:
    pieces = {file.path.name: _engine_piece(file, settings)}
    return GpuRunner(pieces, device=settings.engine.device, streams=settings.streams)


def chain_on_gpu(path: Path, settings: Settings) -> Runner:
    """A chain's engines, and between them its other pieces on the CPU."""
    manifest, folder = chain.read_manifest(path), chain.folder_of(path)
    pieces = {
        link.model: _engine_piece(EngineFile(folder / link.engine, folder / link.model), settings)
        if link.engine
        else _host_piece(folder / link.model, settings)
        for link in manifest.pieces
    }
    return GpuRunner(pieces, manifest.outputs, device=settings.engine.device, streams=settings.streams)


def _engine_piece(file: EngineFile, settings: Settings) -> Piece:
    load = functools.cache(lambda: LoadedEngine(file, settings.engine, settings.runtime_cache))  # streams share it
    return lambda lane: EngineStage(lane, load(), settings.cuda_graph, settings.engine_profile)


def _host_piece(model: Path, settings: Settings) -> Piece:
    def stage(lane: Lane) -> Stage:
        return HostStage(lane, OrtRunner(model, threads=settings.threads, custom_op_libs=settings.custom_op_libs))

    return stage
