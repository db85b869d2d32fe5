"""A model that was cut into pieces: the manifest of their wiring, and a runner for the whole."""

from __future__ import annotations

import contextlib
import dataclasses
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnxopt.errors import InputError
from onnxopt.runtime.ort import OrtRunner
from onnxopt.runtime.runner import Feed, Outputs, Runner

FORMAT = 1
MANIFEST = "partition.json"


@dataclass(frozen=True)
class Link:
    """One piece. It reads the model's inputs and earlier pieces' outputs by name."""

    model: str
    engine: str | None
    """None for a piece that runs outside TensorRT."""
    inputs: Sequence[str]
    outputs: Sequence[str]


@dataclass(frozen=True)
class Manifest:
    inputs: Sequence[str]
    outputs: Sequence[str]
    pieces: Sequence[Link]

    def to_json(self) -> bytes:
        return json.dumps({"format": FORMAT, **dataclasses.asdict(self)}, indent=2).encode() + b"\n"


def is_chain(path: Path) -> bool:
    return path.name == MANIFEST or (path / MANIFEST).is_file()


def folder_of(path: Path) -> Path:
    return path.parent if path.name == MANIFEST else path


def _names(items: Any) -> list[str]:
    if not isinstance(items, list) or not all(isinstance(item, str) for item in items):
        raise TypeError("a list of names is something else")
    return items


def _file(name: Any) -> str:
    if not isinstance(name, str) or name in ("", "..") or Path(name).name != name or not name.isprintable():
        raise ValueError(f"{name!r} is not the name of a file in its folder")
    return name


def read_manifest(path: Path) -> Manifest:
    """Read a partition's folder, or the manifest in it."""
    path = folder_of(path) / MANIFEST
    try:
        document = json.loads(path.read_bytes())
        if document["format"] != FORMAT:
            raise InputError(f"{path} has format {document['format']}, and this onnxopt reads {FORMAT}. Upgrade it.")
        pieces = [
            Link(_file(p["model"]), p["engine"] and _file(p["engine"]), _names(p["inputs"]), _names(p["outputs"]))
            for p in document["pieces"]
        ]
        manifest = Manifest(_names(document["inputs"]), _names(document["outputs"]), pieces)
        known = set(manifest.inputs)
        for wanted, given in (*((piece.inputs, piece.outputs) for piece in pieces), (manifest.outputs, ())):
            if missing := [name for name in wanted if name not in known]:
                raise ValueError(f"nothing gives {missing[0]!r} before it is needed")
            known.update(given)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise InputError(f"{path} is damaged ({error}). Run 'onnxopt partition' again.") from error
    return manifest


class ChainRunner(Runner):
    """Runs the pieces in turn, passing values through the host's memory. `load` makes each piece's runner."""

    def __init__(self, path: Path, load: Callable[[Path, Link], Runner]) -> None:
        self._manifest = read_manifest(path)
        with contextlib.ExitStack() as stack:
            self._runners = [stack.enter_context(load(folder_of(path), link)) for link in self._manifest.pieces]
            self._stack = stack.pop_all()

    def execute(self, feed: Feed) -> Outputs:
        values = dict(feed)
        for link, runner in zip(self._manifest.pieces, self._runners, strict=True):
            values |= runner.run({name: values[name] for name in link.inputs if name in values})
        return {name: values[name] for name in self._manifest.outputs}

    def close(self) -> None:
        self._stack.close()


def replay_chain(path: Path, given: Sequence[Feed], custom_op_libs: Sequence[Path] = ()) -> list[Outputs]:
    """A chain's outputs on each feed, with every piece in ONNX Runtime on the CPU."""

    def load(folder: Path, link: Link) -> Runner:
        return OrtRunner(folder / link.model, optimize=False, custom_op_libs=custom_op_libs)

    with ChainRunner(path, load) as runner:
        return [runner.run(feed) for feed in given]
