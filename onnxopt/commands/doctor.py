"""What this machine has, which backends work on it, and the command that repairs each one that does not."""

from __future__ import annotations

import importlib.util
import platform
import shlex
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import onnx

from onnxopt.commands.bench.run import bench
from onnxopt.errors import BackendUnavailableError, OnnxoptError
from onnxopt.runtime import ort
from onnxopt.runtime.backend import Backend
from onnxopt.runtime.environment import installed_version
from onnxopt.runtime.gpu import driver
from onnxopt.runtime.isolation import Progress
from onnxopt.runtime.runner import RunError
from onnxopt.runtime.settings import EngineOptions
from onnxopt.targets import backend_named
from onnxopt.targets.tensorrt.runtime import edition as editions

_RUNTIMES = ("onnxruntime", "onnxruntime-gpu", "onnxruntime-directml", "onnxruntime-openvino", "onnxruntime-qnn")
_ORT_FOR_CUDA = {12: "onnxruntime-gpu[cuda,cudnn]>=1.22,<1.27", 13: "onnxruntime-gpu[cuda,cudnn]>=1.28"}
_GET_A_DRIVER = "Install NVIDIA's driver, version 525 or later: https://www.nvidia.com/drivers"
_TINY = """<ir_version: 8, opset_import: ["" : 17]>
tiny (float[batch, 1, 3, 3] x) => (float[batch, 2] y) <
    float[1, 1, 2, 2] kernel = {0.5, -0.25, 0.25, 0.5},
    float[4, 2] w = {0.125, -0.25, 0.375, -0.5, 0.625, -0.75, 0.875, -1}
> {
    image = Conv (x, kernel)
    rows = Flatten (image)
    product = MatMul (rows, w)
    y = Tanh (product)
}"""
"""It has a convolution because the CUDA provider can start without cuDNN, and miss it only there."""


@dataclass(frozen=True)
class Finding:
    name: str
    status: Literal["ok", "missing", "broken"]
    """"missing" only disables a feature. "broken" is installed, but does not work or clashes with another package."""
    detail: str
    remedy: str | None = None


@dataclass(frozen=True)
class DoctorResult:
    components: Sequence[Finding]
    backends: Sequence[Finding]
    """One is "ok" if a tiny model ran on it and gave the right outputs."""

    @property
    def healthy(self) -> bool:
        return all(finding.status != "broken" for finding in (*self.components, *self.backends))


def doctor(*, device: int = 0, progress: Progress | None = None) -> DoctorResult:
    """Look at the driver, the GPU and the libraries, and run a tiny model on each backend."""
    found = driver.find_gpu(device)
    gpu = None if isinstance(found, str) else found
    stack = _Stack(gpu)
    components = [
        Finding("Python", "ok", f"{platform.python_version()} on {platform.platform()}"),
        stack.bindings(),
        *stack.hardware(found),
        *stack.onnxruntime(),
        stack.tensorrt(device),
    ]
    remedies = {finding.name: finding.remedy for finding in components}
    for_gpu = ["cuda-bindings", "Driver"]
    needs = {
        "ort-cpu": ["ONNX Runtime"],
        "ort-cuda": [*for_gpu, "ONNX Runtime", "cuDNN"],
        "tensorrt": [*for_gpu, "TensorRT"],
    }
    backends = []
    for name, names in needs.items():
        if progress:
            progress(f"Trying {name}")
        last_resort = stack.install_ort() if name == "ort-cuda" else None
        remedy = next((remedies[needed] for needed in names if remedies.get(needed)), last_resort)
        backends.append(_try_backend(backend_named(name), device, remedy))
    return DoctorResult(components, backends)


def pip(verb: str, *packages: str) -> str:
    """The command for this environment. Those that uv makes have no pip."""
    if importlib.util.find_spec("pip"):
        words = [sys.executable, "-m", "pip", verb, *(["-y"] if verb == "uninstall" else []), *packages]
    else:
        words = ["uv", "pip", verb, "--python", sys.executable, *packages]
    if sys.platform == "win32":  # cmd would take < and > for redirections
        return " ".join(f'"{word}"' if {*word} & {*"<>[, "} else word for word in words)
    return shlex.join(words)


def _reinstall(installed: Sequence[str], install: str) -> str:
    return f"{pip('uninstall', *installed)} && {install}" if installed else install


class _Stack:
    """The libraries, checked against the newest CUDA that both the driver and this Python have wheels for."""

    def __init__(self, gpu: driver.Gpu | None) -> None:
        self.gpu = gpu
        self.cuda = 12 if (gpu and gpu.cuda[0] < 13) or sys.version_info < (3, 11) else 13

    def install_ort(self) -> str:
        return pip("install", _ORT_FOR_CUDA[self.cuda])

    def bindings(self) -> Finding:
        version = installed_version("cuda-bindings")
        remedy = pip("install", f"cuda-bindings=={self.cuda}.*")
        if version is None:
            return Finding("cuda-bindings", "missing", "It is not installed.", remedy)
        if self.gpu and int(version.partition(".")[0]) > self.gpu.cuda[0]:
            return Finding("cuda-bindings", "broken", f"{version} is newer than the driver's CUDA.", remedy)
        return Finding("cuda-bindings", "ok", version)

    def hardware(self, gpu: driver.Gpu | str) -> Iterator[Finding]:
        if isinstance(gpu, str):
            yield Finding("Driver", "missing", f"{gpu[0].upper()}{gpu[1:]}.", _GET_A_DRIVER)
            return
        version = "for CUDA {}.{}".format(*gpu.cuda)
        if gpu.cuda[0] < 12:
            yield Finding("Driver", "broken", version, _GET_A_DRIVER)
        else:
            yield Finding("Driver", "ok", version)
        yield Finding("GPU", "ok", str(gpu))

    def onnxruntime(self) -> Iterator[Finding]:
        versions = {name: version for name in _RUNTIMES if (version := installed_version(name))}
        listed = " and ".join(f"{name} {version}" for name, version in versions.items())
        wanted = _ORT_FOR_CUDA[self.cuda] if self.gpu and platform.machine() in ("x86_64", "AMD64") else "onnxruntime"
        reinstall = _reinstall(list(versions), pip("install", wanted))
        if len(versions) > 1:
            yield Finding("ONNX Runtime", "broken", f"{listed} overwrite each other's files.", reinstall)
            return
        try:
            with backend_named("ort-cpu").child() as child:
                version, cuda = child.call(ort.build_versions)
        except RunError as error:
            yield Finding("ONNX Runtime", "broken", f"It does not load: {error}", reinstall)
            return
        listed = listed or version
        if cuda is None:
            yield Finding("ONNX Runtime", "ok", f"{listed}, without CUDA")
            if self.gpu:
                yield Finding("cuDNN", "missing", "This ONNX Runtime cannot use it.", reinstall)
        elif self.gpu and cuda > self.gpu.cuda[0]:
            yield Finding("ONNX Runtime", "broken", f"{listed} needs a driver for CUDA {cuda}.", self.install_ort())
        else:
            yield Finding("ONNX Runtime", "ok", f"{listed}, for CUDA {cuda}")
            yield _cudnn(cuda, version)

    def tensorrt(self, device: int) -> Finding:
        rtx_fits = self.gpu is None or editions.Edition(editions.RTX, "").supports(self.gpu)
        remedy = pip("install", f"tensorrt-rtx-cu{self.cuda}" if rtx_fits else f"tensorrt-cu{self.cuda}")
        present = [
            name
            for stem in ("tensorrt-rtx", "tensorrt")
            for cuda in ("", "-cu12", "-cu13")
            for part in ("", "-libs", "-bindings")
            if installed_version(name := f"{stem}{cuda}{part}")
        ]
        if not present and not any(map(importlib.util.find_spec, (editions.RTX, editions.CLASSIC))):
            return Finding("TensorRT", "missing", "It is not installed.", remedy)
        reinstall = _reinstall(present, remedy)
        for stem in ("tensorrt-rtx", "tensorrt"):
            if {f"{stem}-cu12", f"{stem}-cu13"} <= {*present}:
                return Finding(
                    "TensorRT", "broken", f"{stem}-cu12 and {stem}-cu13 overwrite each other's files.", reinstall
                )
        try:
            edition = editions.find_edition(device)
            with backend_named("ort-cpu").child() as child:
                child.call(_load, edition)
        except (BackendUnavailableError, RunError) as error:
            return Finding("TensorRT", "broken", str(error), reinstall)
        if self.gpu and (obstacle := edition.obstacle(device)):
            return Finding(
                "TensorRT", "broken", f"{edition} builds engines but cannot run them: {obstacle}.", reinstall
            )
        return Finding("TensorRT", "ok", str(edition) + (f", for CUDA {edition.cuda}" if edition.cuda else ""))


def _cudnn(cuda: int, onnxruntime: str) -> Finding:
    if version := installed_version(f"nvidia-cudnn-cu{cuda}"):
        return Finding("cuDNN", "ok", f"{version}, for CUDA {cuda}")
    remedy = pip("install", f"onnxruntime-gpu[cuda,cudnn]=={onnxruntime}")
    return Finding("cuDNN", "missing", "Pip has not installed it, so ort-cuda needs the system's.", remedy)


def _load(edition: editions.Edition) -> None:
    edition.load()


def _try_backend(backend: Backend, device: int, remedy: str | None) -> Finding:
    """Run the tiny model through `bench`, which compares its outputs with those on the CPU."""
    name = backend.name
    if problem := backend.obstacle(device):
        return Finding(name, "missing", problem, remedy)
    with tempfile.TemporaryDirectory(prefix="onnxopt-") as scratch:
        onnx.save(onnx.parser.parse_model(_TINY), model := Path(scratch, "tiny.onnx"))
        options = EngineOptions(device=device, cache=False)
        try:
            rows = bench([model, model], backends=[name], seconds=0, warm_up_ms=0, engine_options=options).rows
        except OnnxoptError as error:
            return Finding(name, "broken", str(error), remedy)
    if problem := next((row.problem for row in rows if row.problem), None):
        return Finding(name, "broken", problem, remedy)
    if not all(row.agrees for row in rows):
        return Finding(name, "broken", "A tiny model runs, but its outputs are not those of the CPU.", remedy)
    graph = {True: " as a CUDA graph", False: " without a CUDA graph", None: ""}[rows[0].cuda_graph]
    return Finding(name, "ok", f"A tiny model runs{graph}" + (", and agrees with the CPU." if backend.on_gpu else "."))
