"""Copies of models in the precision that the result will be saved in, so that what is timed is what users get."""

from __future__ import annotations

import shutil
from collections.abc import Collection
from pathlib import Path

from onnxopt import graph
from onnxopt.data.files import checked_feed
from onnxopt.data.generator import InputGenerator
from onnxopt.data.interface import input_specs
from onnxopt.precision.half.conversion import convert
from onnxopt.precision.request import Request
from onnxopt.runtime.runner import Feed
from onnxopt.session import Session


class Converter:
    """It needs the generator and the kept nodes of the final conversion, or it would choose other nodes."""

    def __init__(self, session: Session, request: Request, generator: InputGenerator, kept: Collection[str]) -> None:
        self.request, self._generator, self._kept = request, generator, kept
        self._session = session
        self._copies: dict[Path, Path] = {}

    def copy_of(self, path: Path) -> Path:
        """In fp32, that is the file itself."""
        if not self.request:
            return path
        if path not in self._copies:
            self._remove_unused()
            model = graph.load(path)
            with self._session.fed_with(self._session.given) as trials:  # its files and warnings are of no further use
                convert(model, self.request, self._generator, trials, self._kept)
            self._copies[path] = self._session.new_folder() / "converted.onnx"
            graph.save(model, self._copies[path])
        return self._copies[path]

    def _remove_unused(self) -> None:
        """A search removes the candidates that lose, and their copies follow."""
        for path in [path for path in self._copies if not path.exists()]:
            shutil.rmtree(self._copies.pop(path).parent)

    def feed_for(self, copy: Path, feed: Feed) -> Feed:
        """With --convert-io, a copy takes its inputs in 16 bits."""
        if not self.request.convert_io:
            return feed
        return checked_feed(input_specs(graph.load(copy)), feed, [])
