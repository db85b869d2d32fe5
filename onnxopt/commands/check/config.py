"""Which models a project guards, read from onnxopt.toml or from [tool.onnxopt] in pyproject.toml."""

from __future__ import annotations

import glob
import os
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnxopt.commands.check.document import Document
from onnxopt.errors import InputError
from onnxopt.storage.files import relative_path

FORMAT = 1
FILE_NAME = "onnxopt.toml"
_NEW_FILE = f"""\
# The models that 'onnxopt check' guards. Commit this file and the goldens folder.
version = {FORMAT}
goldens = "goldens"
"""


@dataclass(frozen=True)
class Entry:
    """One configured model. `settings` has the defaults filled in, and its paths are relative to `root`."""

    name: str
    path: Path
    golden: Path
    root: Path
    settings: Mapping[str, Any]


@dataclass(frozen=True)
class Config:
    document: Document
    entries: Sequence[Entry]
    """Sorted by name."""


def find(folder: Path) -> Path | None:
    """The nearest configuration, in this folder or above it within the same repository."""
    for candidate in (folder, *folder.parents):
        if (candidate / FILE_NAME).is_file():
            return candidate / FILE_NAME
        project = candidate / "pyproject.toml"
        if project.is_file() and _our_table(Document.read(project)) is not None:
            return project
        if (candidate / ".git").exists():
            break
    return None


def load(path: str | os.PathLike[str] | None = None, *, create: bool = False) -> Config:
    """Read a configuration, by default the nearest. With `create`, a missing one is empty and not yet saved."""
    file = Path(os.path.abspath(path)) if path is not None else find(Path.cwd())
    if create and (file is None or not file.exists()):
        file = file or Path.cwd() / FILE_NAME
        return _resolve(Document(file, "[tool.onnxopt]\n" if file.name == "pyproject.toml" else _NEW_FILE))
    if file is None:
        raise InputError(f"There is no {FILE_NAME} here. Make one with 'onnxopt check --update MODEL'.")
    return _resolve(Document.read(file))


def with_model(config: Config, model: Path, options: Mapping[str, Any]) -> Config:
    """The configuration with a model added, unless it is there with these options already. Nothing is saved."""
    document = config.document
    root = document.path.parent
    table = {"path": relative_path(model, root), **options}
    if "inputs" in table:
        table["inputs"] = tuple(relative_path(path, root) for path in table["inputs"])
    for entry in entries_of(config, model):
        if _merge(entry.settings, table) == {**entry.settings, "path": table["path"]}:
            return config
    extended = document.with_table("tool.onnxopt.model" if document.path.name == "pyproject.toml" else "model", table)
    try:
        extended.parse()
    except InputError:
        raise InputError(f"{document.path} does not list its models as [[model]]. Add {model} by hand.") from None
    return _resolve(extended)


def entries_of(config: Config, model: Path) -> list[Entry]:
    return [entry for entry in config.entries if os.path.realpath(entry.path) == os.path.realpath(model)]


def locate(root: Path, written: str) -> Path:
    """An accent is one character or two depending on the system that saved the name, so look for both."""
    forms = (written, unicodedata.normalize("NFC", written), unicodedata.normalize("NFD", written))
    return next((root / form for form in forms if os.path.exists(root / form)), root / written)


def _our_table(document: Document) -> Any:
    table = document.parse()
    tools = table.get("tool")
    if isinstance(tools, dict) and "onnxopt" in tools:
        return tools["onnxopt"]
    return None if document.path.name == "pyproject.toml" else table


def _resolve(document: Document) -> Config:
    from onnxopt.commands.check import settings  # slow to import, and the child processes do not need it

    table = _our_table(document)
    version = table.get("version") if isinstance(table, dict) else None
    try:
        if isinstance(version, int) and version > FORMAT:
            raise InputError(f"it has version {version}, and this onnxopt reads version {FORMAT}. Upgrade onnxopt.")
        top = settings.validate({} if table is None else table)
        return Config(document, _entries(top, document.path.parent))
    except InputError as error:
        raise InputError(f"{document.path}: {error}") from None


def _entries(top: Mapping[str, Any], root: Path) -> list[Entry]:
    """A later [[model]] of the same name refines an earlier one, so a glob can be followed by its exceptions."""
    goldens = root / top.get("goldens", "goldens")
    entries: dict[str, Entry] = {}
    for table in top.get("model", ()):
        for name, path in _models(table, root):
            earlier = entries.get(name.casefold())  # on some systems, names that differ in case are one golden
            if earlier and os.path.realpath(earlier.path) != os.path.realpath(path):
                raise InputError(f"{earlier.path} and {path} are both named {name!r}. Give one of them a 'name'.")
            merged = _merge(earlier.settings if earlier else top.get("defaults", {}), table)
            entries[name.casefold()] = Entry(name, path, goldens / f"{name}.json", root, merged)
    return sorted(entries.values(), key=lambda entry: entry.name)


def _models(table: Mapping[str, Any], root: Path) -> Iterator[tuple[str, Path]]:
    """The files that a [[model]] stands for, by name. A path that matches nothing is kept, and fails its check."""
    if "path" not in table:
        raise InputError('a [[model]] has no path. Add a line such as path = "models/*.onnx".')
    paths = [locate(root, table["path"])]
    if not os.path.exists(paths[0]):
        matches = sorted(glob.glob(table["path"], root_dir=root, recursive=True))
        paths = [root / m for m in matches if not m.endswith(".opt.onnx") and (root / m).is_file()] or paths
    if "name" in table and len(paths) > 1:
        raise InputError(f"{table['path']!r} matches {len(paths)} files, which cannot share a name. Remove 'name'.")
    for path in paths:
        name = table.get("name") or re.sub(r"(?i)\.onnx$", "", relative_path(path, root))
        parts = [part for part in re.sub(r'[<>:"|?*\x00-\x1f]', "_", name).split("/") if part.strip(". ")]
        yield unicodedata.normalize("NFC", "/".join(parts)) or "model", path


def _merge(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in changes.items():
        merged[key] = _merge(base.get(key, {}), value) if isinstance(value, Mapping) else value
    return merged
