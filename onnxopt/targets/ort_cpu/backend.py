"""Runs models in ONNX Runtime's CPU provider."""

from __future__ import annotations

import functools
from pathlib import Path

from onnxopt.runtime.backend import Backend, Prepared, Workload
from onnxopt.runtime.chain import open_runner
from onnxopt.runtime.ort import OrtRunner


class OrtCpuBackend(Backend):
    name, on_gpu = "ort-cpu", False

    def prepare(self, model: Path, workload: Workload, folder: Path | None) -> Prepared:
        settings = workload.settings
        load = functools.partial(OrtRunner, threads=settings.threads, custom_op_libs=settings.custom_op_libs)
        return Prepared(functools.partial(open_runner, model, load))


BACKEND = OrtCpuBackend()
