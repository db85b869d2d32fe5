"""Plugin libraries, and the libraries that they depend on."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from onnxopt.errors import InputError

_LOAD_WITH_ALTERED_SEARCH_PATH = 0x8  # Windows then looks beside the DLL and on PATH, which Python's default leaves out


def load_plugins(trt: Any, logger: Any, plugins: Sequence[Path]) -> None:
    """A library registers its plugins either as it loads or through its `getCreators`."""
    trt.init_libnvinfer_plugins(logger, "")
    if plugins:
        _preload_cuda_runtime()
    for plugin in plugins:
        library = open_library(plugin)
        if hasattr(library, "getCreators") or hasattr(library, "getPluginCreators"):
            trt.get_plugin_registry().load_library(str(Path(plugin).resolve()))


def open_library(plugin: Path) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(Path(plugin).resolve()), ctypes.RTLD_GLOBAL, winmode=_LOAD_WITH_ALTERED_SEARCH_PATH)
    except OSError as error:
        raise InputError(
            f"Cannot load the plugin library {plugin}: {error}. "
            "What it depends on must be on LD_LIBRARY_PATH or, on Windows, beside it or on PATH."
        ) from error


def _preload_cuda_runtime() -> None:
    """Most plugins need it, and the copy that pip installs is on no search path."""
    with contextlib.suppress(ImportError, RuntimeError):
        from cuda import pathfinder

        pathfinder.load_nvidia_dynamic_lib("cudart")
