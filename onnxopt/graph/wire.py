"""Just enough of protobuf's wire format to move weights between files without holding them in memory."""

from __future__ import annotations

import mmap
from collections.abc import Iterator
from typing import BinaryIO

import onnx
from google.protobuf.message import DecodeError

from onnxopt.graph.tensor import SMALL_BYTES, Extent, SourceFile
from onnxopt.graph.writer import Weights

_GRAPH = onnx.ModelProto.GRAPH_FIELD_NUMBER << 3 | 2
_INITIALIZER = onnx.GraphProto.INITIALIZER_FIELD_NUMBER << 3 | 2
_RAW_DATA = onnx.TensorProto.RAW_DATA_FIELD_NUMBER << 3 | 2
_FIXED_WIDTHS = {1: 8, 5: 4}


def _read_varint(data: mmap.mmap, at: int) -> tuple[int, int]:
    number = 0
    for shift in range(0, 70, 7):
        byte = data[at]
        number |= (byte & 127) << shift
        at += 1
        if byte < 128:
            return number, at
    raise DecodeError("a number is too long")


def _varint(number: int) -> bytes:
    shifts = range(0, max(number.bit_length(), 1), 7)
    return bytes(number >> shift & 127 | (128 if number >> shift + 7 else 0) for shift in shifts)


def _heading(tag: int, length: int) -> bytes:
    return _varint(tag) + _varint(length)


def _fields(data: mmap.mmap, start: int, end: int) -> Iterator[tuple[int, int, int, int]]:
    """Each field's tag, and where it starts, where its content starts, and where it ends."""
    while start < end:
        tag, content = _read_varint(data, start)
        if tag & 7 == 2:
            length, content = _read_varint(data, content)
            stop = content + length
        elif tag & 7 == 0:
            stop = _read_varint(data, content)[1]
        else:
            stop = content + _FIXED_WIDTHS.get(tag & 7, end)
        if stop > end:
            raise DecodeError("a field runs past the end of its message")
        yield tag, start, content, stop
        start = stop


def read_model(file: SourceFile) -> tuple[onnx.ModelProto, dict[int, Extent]]:
    """Parse a model without the bytes of its large initializers. Also returns where those lie, by their index."""
    proto = onnx.ModelProto()
    extents = {}
    count = 0
    with file.opened() as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data:
        try:
            for tag, start, content, stop in _fields(data, 0, file.size):
                if tag != _GRAPH:
                    proto.MergeFromString(data[start:stop])
                    continue
                pieces, copied = [], content
                for tag, start, inner, end in _fields(data, content, stop):
                    count += tag == _INITIALIZER
                    if tag != _INITIALIZER or end - inner <= SMALL_BYTES:
                        continue
                    header = b""
                    for field, first, raw, last in _fields(data, inner, end):
                        if field == _RAW_DATA:
                            extents[count - 1] = Extent(file, raw, last - raw)
                        else:
                            header += data[first:last]
                    pieces += [data[copied:start], _heading(_INITIALIZER, len(header)), header]
                    copied = end
                proto.graph.MergeFromString(b"".join([*pieces, data[copied:stop]]))
                proto.graph.SetInParent()
        except IndexError as error:
            raise DecodeError("the file ends within a number") from error
    return proto, extents


def write_model(skeleton: onnx.ModelProto, weights: Weights, stream: BinaryIO) -> None:
    """Write a model whose main graph gets these initializers, reading or computing one at a time."""
    graph = skeleton.graph.SerializeToString(deterministic=True)
    skeleton.ClearField("graph")
    headings = []
    for name, tensor in weights:
        is_whole = tensor.dtype == onnx.TensorProto.STRING or (tensor.header is not None and not tensor.extent)
        header = onnx.TensorProto()
        header.CopyFrom(tensor.to_proto() if is_whole else tensor.describe())
        header.name = name
        pending = 0 if is_whole else tensor.nbytes
        head = header.SerializeToString(deterministic=True) + (b"" if is_whole else _heading(_RAW_DATA, pending))
        headings.append((_heading(_INITIALIZER, len(head) + pending) + head, pending))
    stream.write(_heading(_GRAPH, len(graph) + sum(len(head) + pending for head, pending in headings)) + graph)
    for (head, pending), (_, tensor) in zip(headings, weights, strict=True):
        stream.write(head)
        if pending:
            stream.writelines(tensor.blocks())
    stream.write(skeleton.SerializeToString(deterministic=True))
