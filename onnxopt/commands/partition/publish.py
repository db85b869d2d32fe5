"""Moves a finished partition into its folder, in place of an earlier one."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from pathlib import Path

from onnxopt.commands.build import refuse_overwriting
from onnxopt.errors import InputError
from onnxopt.graph import Model, load, save
from onnxopt.runtime.chain import MANIFEST, models_of, read_manifest


def _files(folder: Path) -> list[Path]:
    """A partition's models and engines."""
    return [*models_of(folder), *(folder / link.engine for link in read_manifest(folder).pieces if link.engine)]


def _data_files(files: Sequence[Path]) -> set[Path]:
    return {data for file in files if file.suffix == ".onnx" and file.is_file() for data in load(file).data_files}


def publish(staged: Path, folder: Path, original: Model) -> list[Path]:
    """Replace an earlier partition, and return the data files that are left over from it.

    While its files are being replaced, the folder has no manifest.
    """
    earlier: list[Path] = []
    earlier_data: set[Path] = set()
    with contextlib.suppress(InputError):
        earlier = _files(folder)
        earlier_data = _data_files(earlier)
    files = [*_files(staged), staged / MANIFEST]
    for file in (*earlier, *(folder / file.name for file in files)):
        refuse_overwriting(file, original)
    folder.mkdir(exist_ok=True)
    for file in (folder / MANIFEST, *earlier):
        file.unlink(missing_ok=True)
    for file in files:
        if _data_files([file]):  # saving gives the data a name that no other file has
            save(load(file), folder / file.name)
        else:
            file.replace(folder / file.name)
    return sorted(earlier_data - _data_files(_files(folder)))
