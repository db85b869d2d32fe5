"""Opening a model or a chain on a GPU, as a function for a child process to call."""

from __future__ import annotations

import functools
from pathlib import Path

from onnxopt.runtime import chain
from onnxopt.runtime.gpu.runner import GpuRunner
from onnxopt.runtime.gpu.session import cuda_stage
from onnxopt.runtime.runner import Runner
from onnxopt.runtime.settings import Settings


def on_cuda(model: Path, settings: Settings) -> Runner:
    """A model, or every piece of a chain, in ONNX Runtime's CUDA provider."""
    stage = functools.partial(
        cuda_stage,
        device=settings.engine.device,
        tf32=settings.engine.tf32,
        cuda_graph=settings.cuda_graph,
        threads=settings.threads,
        custom_op_libs=settings.custom_op_libs,
    )
    pieces = {file.name: functools.partial(stage, model=file) for file in chain.models_of(model)}
    outputs = chain.read_manifest(model).outputs if chain.is_chain(model) else None
    return GpuRunner(pieces, outputs, device=settings.engine.device)
