"""Attributes between their protobuf and their plain Python form."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import AttributeProto, helper

from onnxopt.graph.tensor import Tensor


def _text(raw: bytes) -> str:
    return raw.decode(errors="surrogateescape")


_DECODERS: dict[int, Callable[[AttributeProto], Any]] = {
    AttributeProto.INT: lambda a: a.i,
    AttributeProto.FLOAT: lambda a: a.f,
    AttributeProto.STRING: lambda a: _text(a.s),
    AttributeProto.INTS: lambda a: tuple(a.ints),
    AttributeProto.FLOATS: lambda a: tuple(a.floats),
    AttributeProto.STRINGS: lambda a: tuple(map(_text, a.strings)),
}


def decode(attribute: AttributeProto) -> Any:
    """Numbers and strings as themselves, and any other kind as it is."""
    decoder = _DECODERS.get(attribute.type)
    return decoder(attribute) if decoder else attribute


def encode(name: str, value: Any) -> AttributeProto:
    """The inverse of `decode`, which also takes a Tensor."""
    if isinstance(value, AttributeProto):
        return value
    if isinstance(value, Tensor):
        return helper.make_attribute(name, value.to_proto())
    if isinstance(value, str):
        return helper.make_attribute(name, value.encode(errors="surrogateescape"))
    return helper.make_attribute(name, value) if value != () else AttributeProto(name=name, type=AttributeProto.INTS)


def constant_value(attrs: dict[str, Any]) -> Tensor | None:
    """The tensor that a Constant node with these attributes gives, unless it is sparse."""
    for name, value in attrs.items():
        if isinstance(value, Tensor):
            return value
        for prefix, dtype in (("value_int", np.int64), ("value_float", np.float32), ("value_string", object)):
            if name.startswith(prefix) and not isinstance(value, AttributeProto):
                return Tensor.of(np.array(value, dtype))
    return None
