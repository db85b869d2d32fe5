"""Runs models in ONNX Runtime's CUDA provider."""

from __future__ import annotations

import functools
from pathlib import Path

from onnxopt.errors import BackendUnavailableError
from onnxopt.runtime import chain
from onnxopt.runtime.backend import Backend, Prepared, Workload
from onnxopt.runtime.gpu import driver, session
from onnxopt.runtime.gpu.runner import GpuRunner
from onnxopt.runtime.runner import RunError, Runner
from onnxopt.runtime.settings import Settings

_PROBE = '<ir_version: 8, opset_import: ["" : 17]> probe (float x) => (float y) { y = Neg (x) }'


class OrtCudaBackend(Backend):
    name, profiling_environment = "ort-cuda", session.BLOCKING_LAUNCHES

    def obstacle(self, device: int = 0) -> str | None:
        import onnx.parser

        if isinstance(gpu := driver.find_gpu(device), str):
            return f"ONNX Runtime cannot use CUDA here: {gpu}."
        try:
            with self.child() as child:
                child.call(session.require_cuda, onnx.parser.parse_model(_PROBE).SerializeToString(), device)
        except (BackendUnavailableError, RunError) as error:
            return str(error)
        return None

    def prepare(self, model: Path, workload: Workload, folder: Path | None) -> Prepared:
        return Prepared(functools.partial(on_cuda, model, workload.settings))


BACKEND = OrtCudaBackend()


def on_cuda(model: Path, settings: Settings) -> Runner:
    """A model, or every piece of a chain, in ONNX Runtime's CUDA provider."""
    stage = functools.partial(
        session.cuda_stage,
        device=settings.engine.device,
        tf32=settings.engine.tf32,
        cuda_graph=settings.cuda_graph,
        threads=settings.threads,
        custom_op_libs=settings.custom_op_libs,
    )
    pieces = {file.name: functools.partial(stage, model=file) for file in chain.models_of(model)}
    outputs = chain.read_manifest(model).outputs if chain.is_chain(model) else None
    return GpuRunner(pieces, outputs, device=settings.engine.device)
