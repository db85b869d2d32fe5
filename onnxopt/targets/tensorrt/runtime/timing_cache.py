"""Classic TensorRT's timing cache, as a file that several builds share."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from onnxopt.errors import InputError
from onnxopt.storage.files import atomic_write, locked


class TimingCache:
    """The timings of one build, which start from those in the file if they are this GPU's."""

    def __init__(self, config: Any, path: Path | None, warnings: list[str]) -> None:
        self._config, self._path, self._warnings = config, path, warnings
        self.timings = config.create_timing_cache(b"")
        if path:
            with locked(_lock_of(path)):
                self._merge_from(path)

    def save(self) -> None:
        """Add what other builds have written in the meantime, and replace the file."""
        if path := self._path:
            with locked(_lock_of(path)):
                if self._merge_from(path):
                    with atomic_write(path) as stream:
                        stream.write(self.timings.serialize())

    def _merge_from(self, path: Path) -> bool:
        try:
            content = path.read_bytes() if path.exists() else b""
        except OSError as error:
            raise InputError(f"Cannot read the timing cache {path}: {error.strerror}. Check the path.") from error
        if not content:
            return True
        stored = self._config.create_timing_cache(content)
        if stored is not None and self.timings.combine(stored, False):
            return True
        self._warnings.append(
            f"{path} is no timing cache of this GPU and this TensorRT, so it was neither used nor changed. "
            "Give each GPU a file of its own."
        )
        self._path = None
        return False


def _lock_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.lock")
