"""Tensors whose bytes lie in files beside the model."""

from __future__ import annotations

import os
from pathlib import Path

from google.protobuf.message import Message
from onnx import TensorProto

from onnxopt.errors import InputError
from onnxopt.graph.tensor import Extent, SourceFile, Tensor


class DataFiles:
    """The data files of one model, by their locations."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self.files: dict[str, SourceFile] = {}

    @property
    def paths(self) -> list[Path]:
        return [file.path for file in self.files.values()]

    def locate(self, tensor: TensorProto) -> Extent:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = entries.get("location", "")
        if location not in self.files:
            self.files[location] = self._find(location, tensor.name)
        file = self.files[location]
        try:
            offset = int(entries.get("offset") or 0)
            length = int(entries.get("length") or Tensor(tensor.data_type, tensor.dims).nbytes)
        except ValueError:
            offset = length = -1
        if offset < 0 or length < 0 or offset + length > file.size:
            raise InputError(f"The external data file {file.path} is too short for {tensor.name!r}. Copy it again.")
        return Extent(file, offset, length)

    def _find(self, location: str, tensor: str) -> SourceFile:
        if self._folder is None:
            raise InputError(f"The tensor {tensor!r} has external data that is not loaded. Pass the model's path.")
        if not isinstance(location, str) or "\0" in location:
            raise InputError(f"The external data path of {tensor!r} is damaged. Export the model again.")
        folder = Path(os.path.abspath(self._folder))
        path = Path(os.path.normpath(folder / location))
        if os.path.isabs(location) or not path.is_relative_to(folder) or not _stays_within(path, folder):
            raise InputError(
                f"The external data path {location!r} leads outside the model's folder. Put a copy beside the model."
            )
        if not path.is_file():
            raise InputError(f"The external data file {path} is missing. Copy it along with the model.")
        try:
            return SourceFile(path)
        except OSError as error:
            raise InputError(f"Cannot read the external data file {path}: {error.strerror}.") from error

    def embed(self, message: Message) -> None:
        """Read every external tensor within a message into it. For the rare places that are not kept lazy."""
        if isinstance(message, TensorProto):
            if message.data_location == TensorProto.EXTERNAL:
                file, offset, length = self.locate(message)
                message.raw_data = file.read(offset, length)
                message.ClearField("external_data")
                message.ClearField("data_location")
            return
        for field, content in message.ListFields():
            if field.message_type is not None:
                for part in [content] if isinstance(content, Message) else content:
                    self.embed(part)


def _stays_within(path: Path, folder: Path) -> bool:
    """Whether links keep the path inside the folder, or inside one that the folder's models are links into.

    Download caches store a model and its data as two links into one folder of blobs.
    """
    target = path.resolve()
    if target.is_relative_to(folder.resolve()):
        return True
    return any(model.is_symlink() and model.resolve().parent == target.parent for model in folder.glob("*.onnx"))
