"""The machine and the libraries, as far as timings depend on them."""

from __future__ import annotations

import platform
import re
from importlib import metadata
from pathlib import Path


def cpu_and_runtime() -> tuple[str, str | None]:
    """The processor's name, and ONNX Runtime's version."""
    return _processor(), installed_version("onnxruntime-gpu") or installed_version("onnxruntime")


def machine_identity() -> tuple[str | None, ...]:
    """What timings on the CPU depend on. Virtual machines give several generations of processor one name."""
    return *cpu_and_runtime(), *map(_cpu_info, ("cpu family", "model", "CPU part"))


def _processor() -> str:
    return _cpu_info("model name") or platform.processor() or platform.machine()


def _cpu_info(field: str) -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(rf"^{field}\s*: (.+)", info.read_text(), re.MULTILINE) if info.exists() else None
    return found[1] if found else ""


def installed_version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None
