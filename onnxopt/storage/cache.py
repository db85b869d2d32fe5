"""The user's cache. One that cannot be read or written only makes work slower."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from onnxopt.errors import InputError
from onnxopt.storage.files import atomic_write


def cache_folder(name: str) -> Path:
    """The name has its format's number in it, so that versions of onnxopt never read each other's entries."""
    import platformdirs

    return Path(os.environ.get("ONNXOPT_CACHE_DIR") or platformdirs.user_cache_dir("onnxopt", appauthor=False), name)


def read_entry(path: Path) -> dict[str, Any] | None:
    """What `write_entry` wrote there. None if there is no such file, or if anything in it has changed."""
    try:
        entry: dict[str, Any] = json.loads(path.read_bytes())
        checksum = entry.pop("checksum")
        return entry if checksum == _digest(entry) else None
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return None


def write_entry(path: Path, content: Mapping[str, object]) -> None:
    with contextlib.suppress(OSError, InputError):
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with atomic_write(path) as stream:
            stream.write(json.dumps({**content, "checksum": _digest(content)}).encode())


def _digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


class Memo:
    """A small JSON entry, stored under a digest of everything that it depends on."""

    def __init__(self, folder: str, *depends_on: object) -> None:
        self._path = cache_folder(folder) / f"{_digest(depends_on)}.json"

    def read(self) -> dict[str, Any] | None:
        return read_entry(self._path)

    def write(self, content: Mapping[str, object]) -> None:
        write_entry(self._path, content)
