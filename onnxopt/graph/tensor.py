"""Constants, whose elements stay on disk or uncomputed until someone asks for them."""

from __future__ import annotations

import contextlib
import math
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from onnxopt.errors import InputError
from onnxopt.graph.types import bits

Array: TypeAlias = NDArray[Any]
SMALL_BYTES = 1 << 14  # up to here, keeping a tensor costs less than fetching it again
_DEFERRED_DEPTH = 12  # a longer chain of pending computations is carried out, to bound the recursion
_BLOCK_BYTES = 1 << 22


def _version(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns


class SourceFile:
    """A file as it was when a model was loaded.

    It is open only during a read, because Windows can neither replace nor delete an open file. A read checks that the
    path still leads to the same content.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._absolute = path.absolute()
        self._held: BinaryIO | None = None
        self._lock = threading.Lock()
        with path.open("rb") as stream:
            status = os.fstat(stream.fileno())
        self.size, self._version = status.st_size, _version(status)

    def hold(self) -> None:
        """Stay readable after the path is replaced or deleted, on systems where an open file does not prevent that."""
        if os.name == "posix" and not self._held:
            self._held = self._open()
            weakref.finalize(self, self._held.close)

    @contextlib.contextmanager
    def opened(self) -> Iterator[BinaryIO]:
        with self._lock, contextlib.nullcontext(self._held) if self._held else self._open() as stream:
            yield stream

    def read(self, offset: int, length: int) -> bytes:
        return self.read_each([offset], length)[0]

    def read_each(self, offsets: Sequence[int], length: int) -> list[bytes]:
        pieces = []
        with self.opened() as stream:
            for offset in offsets:
                stream.seek(offset)
                pieces.append(stream.read(length))
        if any(len(piece) < length for piece in pieces):
            raise self._changed()
        return pieces

    def _open(self) -> BinaryIO:
        try:
            stream = self._absolute.open("rb")
        except OSError as error:
            raise InputError(f"Cannot read {self.path} any longer: {error.strerror}.") from error
        if _version(os.fstat(stream.fileno())) != self._version:
            stream.close()
            raise self._changed()
        return stream

    def _changed(self) -> InputError:
        return InputError(f"{self.path} changed while it was in use. Try again once it is written.")


class Extent(NamedTuple):
    """Where a tensor's raw bytes lie."""

    file: SourceFile
    offset: int
    length: int


class Tensor:
    """An immutable constant. `header` is the TensorProto that it came from, if any."""

    __slots__ = ("_array", "_compute", "_depth", "dtype", "extent", "header", "shape", "size")

    def __init__(
        self, dtype: int, shape: Sequence[int], header: TensorProto | None = None, extent: Extent | None = None
    ) -> None:
        self.dtype = dtype
        self.shape = tuple(shape)
        self.header = header
        self.extent = extent
        self.size = math.prod(self.shape)
        self._array: Array | None = None
        self._compute: Callable[[], Array] | None = None
        self._depth = 0

    @staticmethod
    def of(array: Array) -> Tensor:
        tensor = Tensor(helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        tensor._array = array
        return tensor

    @staticmethod
    def derived(shape: Sequence[int], function: Callable[..., Any], *sources: Tensor, dtype: int = 0) -> Tensor:
        """function(*arrays), cast to `dtype` (by default the first source's) and reshaped to `shape`.

        A large result is computed on demand, so a rewrite that is tried and dropped never reads the weights.
        """
        tensor = Tensor(dtype or sources[0].dtype, shape)
        numpy_dtype, dims = tensor.numpy_dtype, tensor.shape

        def compute() -> Array:
            with np.errstate(all="ignore"):
                return np.asarray(function(*(s.array() for s in sources)), numpy_dtype).reshape(dims)

        depth = 1 + sum(source._depth for source in sources if source._array is None)
        if depth > _DEFERRED_DEPTH + len(sources) or all(t.nbytes <= SMALL_BYTES for t in (tensor, *sources)):
            tensor._array = compute()
        else:
            tensor._compute, tensor._depth = compute, depth
        return tensor

    @property
    def nbytes(self) -> int:
        return (self.size * bits(self.dtype) + 7) // 8

    @property
    def numpy_dtype(self) -> np.dtype[Any]:
        return helper.tensor_dtype_to_np_dtype(self.dtype)

    def array(self) -> Array:
        """The elements. Do not write to them."""
        if self._array is not None:
            return self._array
        array = self._compute() if self._compute else self._decode()
        if self.nbytes <= SMALL_BYTES:
            self._array = array
        return array

    def _decode(self) -> Array:
        if self.extent and not bits(self.dtype) % 8:
            raw = self.extent.file.read(self.extent.offset, self.extent.length)
            return np.frombuffer(raw, self.numpy_dtype).reshape(self.shape)
        try:
            return numpy_helper.to_array(self.to_proto())
        except (ValueError, TypeError, KeyError) as error:
            name = self.header.name if self.header else ""
            raise InputError(f"The tensor {name!r} is damaged ({error}). Export the model again.") from error

    def blocks(self) -> Iterator[bytes | memoryview]:
        """The elements as ONNX's raw data, a few megabytes at a time where they come from a file. Not for strings."""
        if self.extent:
            file, offset, length = self.extent
            for start in range(0, length, _BLOCK_BYTES):
                yield file.read(offset + start, min(_BLOCK_BYTES, length - start))
        elif self.header is not None and self.header.HasField("raw_data"):
            yield self.header.raw_data
        elif bits(self.dtype) % 8:
            yield numpy_helper.from_array(self.array()).raw_data
        else:
            yield np.ascontiguousarray(self.array()).reshape(-1).view(np.uint8).data

    def describe(self) -> TensorProto:
        """The TensorProto without its elements."""
        proto = TensorProto(data_type=self.dtype, dims=self.shape)
        if self.header is not None:
            proto.metadata_props.extend(self.header.metadata_props)
            if self.header.doc_string:
                proto.doc_string = self.header.doc_string
        return proto

    def to_proto(self) -> TensorProto:
        if self.header is not None and not self.extent:
            return self.header
        if self.dtype == TensorProto.STRING:
            return numpy_helper.from_array(self.array())
        proto = self.describe()
        proto.raw_data = b"".join(self.blocks())
        return proto

    def __repr__(self) -> str:
        return str(self.array().tolist()) if self.size <= 8 else f"{self.numpy_dtype}{list(self.shape)}"
