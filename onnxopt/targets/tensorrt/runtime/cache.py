"""Engines that were built before. A cache that cannot be read or written only makes builds slower."""

from __future__ import annotations

import contextlib
import hashlib
import json
import shutil
from collections.abc import Iterable
from pathlib import Path

from onnxopt.errors import InputError
from onnxopt.storage.cache import cache_folder, read_entry, write_entry
from onnxopt.storage.files import atomic_write, sha256
from onnxopt.targets.tensorrt.runtime.builder import Built

FORMAT = 1
LIMIT_BYTES = 4 << 30


def folder() -> Path:
    return cache_folder(f"engines-v{FORMAT}")


def key(files: Iterable[Path], settings: object) -> str:
    """A name for the content of some files together with some JSON."""
    return hashlib.sha256(json.dumps([list(map(sha256, files)), settings], sort_keys=True).encode()).hexdigest()


def copy(source: Path, destination: Path) -> None:
    with source.open("rb") as original, atomic_write(destination) as stream:
        shutil.copyfileobj(original, stream)


def fetch(name: str) -> tuple[Path, Built] | None:
    """An engine and what its builder said, if they are there and whole."""
    engine = folder() / f"{name}.engine"
    entry = read_entry(engine.with_suffix(".json"))
    try:
        if entry is None or entry["sha256"] != sha256(engine):
            return None
    except OSError:
        return None
    with contextlib.suppress(OSError):
        engine.touch()
    return engine, Built(entry["layers"], entry["warnings"], entry["output_shapes"])


def store(name: str, engine: Path, built: Built) -> None:
    with contextlib.suppress(OSError, InputError):
        if (size := engine.stat().st_size) > LIMIT_BYTES:
            return
        folder().mkdir(0o700, parents=True, exist_ok=True)  # engines hold weights
        _evict(LIMIT_BYTES - size)
        copy(engine, folder() / f"{name}.engine")
        write_entry(folder() / f"{name}.json", {"format": FORMAT, "sha256": sha256(engine), **vars(built)})


def _evict(room: int) -> None:
    """Keep the most recently used engines that fit."""
    for engine in sorted(folder().glob("*.engine"), key=lambda path: path.stat().st_mtime, reverse=True):
        room -= engine.stat().st_size
        if room < 0:
            engine.with_suffix(".json").unlink(missing_ok=True)
            engine.unlink(missing_ok=True)
