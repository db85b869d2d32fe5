"""Inputs that are maps, as scikit-learn's DictVectorizer takes them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto

from onnxopt.errors import InputError
from onnxopt.graph import Value

_FEW_KEYS, _MOST_KEYS = 3, 1 << 16  # of a CastMap, which takes any


@dataclass(frozen=True)
class MapSpec:
    has_text_keys: bool
    value_type: int
    """The values' ONNX element type."""
    keys: tuple[str | int, ...] = ()
    """Those that the graph looks up."""

    @staticmethod
    def of(kind: onnx.TypeProto.Map, value: Value) -> MapSpec:
        return MapSpec(kind.key_type == TensorProto.STRING, kind.value_type.tensor_type.elem_type, _keys(value))

    def fitted(self, name: str, given: Any) -> dict[Any, Any]:
        """A map with Python's own types, by which ONNX Runtime tells its type. JSON has only text for keys."""
        if not isinstance(given, Mapping):
            raise InputError(f"The input {name!r} takes a map. Give a JSON object, or a dict in Python.")
        try:
            return {self._key(key): self._value(np.asarray(item).item()) for key, item in given.items()}
        except (TypeError, ValueError) as error:
            raise InputError(
                f"The map for the input {name!r} has a key or value of the wrong type: {error}."
            ) from error

    def made_up(self, rng: np.random.Generator) -> dict[Any, Any]:
        numbers = (
            rng.standard_normal(len(self.keys)).round(3) if self._has_floats else rng.integers(0, 9, len(self.keys))
        )
        return {key: self._value(number) for key, number in zip(self.keys, numbers.tolist(), strict=True)}

    @property
    def _has_floats(self) -> bool:
        return self.value_type in (TensorProto.FLOAT, TensorProto.DOUBLE)

    def _key(self, key: Any) -> str | int:
        return str(key) if self.has_text_keys else int(str(key))

    def _value(self, item: Any) -> str | float | int:
        if self.value_type == TensorProto.STRING:
            return str(item)
        return float(item) if self._has_floats else int(str(item))


def _keys(value: Value) -> tuple[str | int, ...]:
    keys: list[str | int] = []
    carriers = [value]
    for carrier in carriers:
        for node in carrier.consumers:
            if node.op == "Identity":
                carriers.append(node.output)
            elif node.op == "ai.onnx.ml::DictVectorizer":
                keys += node.attrs.get("string_vocabulary") or node.attrs.get("int64_vocabulary") or ()
            elif node.op == "ai.onnx.ml::CastMap":
                keys += range(min(node.attrs.get("max_map", _FEW_KEYS), _MOST_KEYS))
    return tuple(dict.fromkeys(keys))
