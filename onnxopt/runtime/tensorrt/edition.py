"""Which TensorRT and which GPU this machine has. Finding out does not import TensorRT."""

from __future__ import annotations

import functools
import importlib
import importlib.metadata
import importlib.util
from dataclasses import dataclass
from typing import Any

from onnxopt.errors import BackendUnavailableError

_RTX, _CLASSIC = "tensorrt_rtx", "tensorrt"
_OLDEST_CLASSIC = 10
_RTX_REMEDY = "Install TensorRT-RTX, which builds with no GPU: pip install tensorrt-rtx, or onnxopt's rtx extra."


@dataclass(frozen=True)
class Edition:
    module: str
    version: str

    @property
    def rtx(self) -> bool:
        return self.module == _RTX

    @property
    def major(self) -> int:
        return int(self.version.partition(".")[0])

    def load(self) -> Any:
        try:
            return importlib.import_module(self.module)
        except (ImportError, OSError) as error:
            raise BackendUnavailableError(f"{self} is installed but does not load ({error}). Reinstall it.") from error

    def __str__(self) -> str:
        return f"{'TensorRT-RTX' if self.rtx else 'TensorRT'} {self.version}"


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: int
    """The compute capability without its dot, such as 89."""


@functools.cache
def find_gpu() -> Gpu | str:
    """The first CUDA device, or why there is none."""
    try:
        from cuda.bindings import runtime

        status, _ = runtime.cudaGetDeviceCount()
        if not status:
            status, device = runtime.cudaGetDeviceProperties(0)
    except ImportError:
        return "the cuda-bindings package is not installed"
    except (RuntimeError, OSError) as error:
        return f"the CUDA runtime does not load ({error})"
    if status:
        return f"there is no NVIDIA GPU with a working driver ({status.name})"
    return Gpu(device.name.decode(errors="replace"), 10 * device.major + device.minor)


def _installed(module: str) -> Edition | None:
    if importlib.util.find_spec(module) is None:
        return None
    for distribution in (module, f"{module}_cu13", f"{module}_cu12"):
        try:
            return Edition(module, importlib.metadata.version(distribution))
        except importlib.metadata.PackageNotFoundError:
            continue
    return Edition(module, Edition(module, "").load().__version__)


def find_edition() -> Edition:
    """Classic TensorRT where it has the GPU that it needs, and otherwise RTX."""
    classic, rtx = _installed(_CLASSIC), _installed(_RTX)
    if classic is None:
        problem = "TensorRT is not installed"
    elif classic.major < _OLDEST_CLASSIC:
        problem = f"{classic} is older than edition {_OLDEST_CLASSIC}"
    elif isinstance(gpu := find_gpu(), str):
        problem = f"{classic} needs a GPU to build, and {gpu}"
    else:
        return classic
    if rtx is None:
        raise BackendUnavailableError(f"{problem}. {_RTX_REMEDY}")
    return rtx
