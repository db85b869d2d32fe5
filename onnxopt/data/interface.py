"""Reads from a model's graph which values its inputs may take."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
from onnx import helper

from onnxopt.data.maps import MapSpec
from onnxopt.data.size_inputs import size_use
from onnxopt.data.specs import InputSpec
from onnxopt.data.switches import settings_of
from onnxopt.graph import Array, Model, Node, Value
from onnxopt.graph.dimensions import dimension_name
from onnxopt.graph.types import FLOATS

_CARRIERS = ("Cast", "Concat", "Expand", "Flatten", "Identity", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze")
_NOISE_SOURCES = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")
_POSITIONS = re.compile(r"(^|[^a-z])pos(itions?)?($|[^a-z])")
_LENGTHS = re.compile(r"len(gth)?s?($|[^a-z])")
_DTYPES = frozenset(helper.get_all_tensor_dtypes())
_MAX_USES = 200  # how far an input is followed
_SMALL = 4096  # elements


def input_specs(model: Model) -> list[InputSpec]:
    quiet = _noise_gains(model)
    return [_with_hints(declared(value), value, quiet.get(value)) for value in model.graph.inputs]


def declared(value: Value) -> InputSpec:
    """An input's declaration. An unnamed, negative or placeholder dimension is the symbol NAME[AXIS]."""
    name, kind = value.name or "", value.info.type if value.info else onnx.TypeProto()
    is_optional = value.default is not None or kind.HasField("optional_type")
    kind = kind.optional_type.elem_type if kind.HasField("optional_type") else kind
    is_sequence = kind.HasField("sequence_type")
    element = kind.sequence_type.elem_type if is_sequence else kind
    if element.HasField("map_type"):
        return InputSpec(name, None, None, is_sequence, is_optional, map=MapSpec.of(element.map_type, value))
    tensor = element.tensor_type
    dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type) if tensor.elem_type in _DTYPES else None
    dims = tuple(_dimension(dim, name, axis) for axis, dim in enumerate(tensor.shape.dim))
    words = ((symbol, dim.dim_param) for symbol, dim in zip(dims, tensor.shape.dim, strict=True))
    aliases = {str(symbol): word for symbol, word in words if isinstance(word, str) and word not in ("", "?", symbol)}
    shape = dims if tensor.HasField("shape") else None
    return InputSpec(name, dtype, shape, is_sequence, is_optional, aliases=aliases)


def _dimension(dim: onnx.TensorShapeProto.Dimension, name: str, axis: int) -> int | str:
    if dim.HasField("dim_value") and dim.dim_value >= 0:
        return dim.dim_value
    return dimension_name(name, axis, dim.dim_param)


def _with_hints(spec: InputSpec, value: Value, quiet: list[int] | None) -> InputSpec:
    hints: dict[str, Any] = {}
    is_integer = spec.dtype is not None and spec.dtype.kind in "iu"
    if value.default:
        if value.default.dtype in FLOATS and value.default.size <= _SMALL:
            hints["example"] = value.default.array() * 1.25 + 0.125
    elif quiet and spec.shape is not None and all(isinstance(dim, int) and 0 < dim <= 16 for dim in spec.shape):
        hints["example"] = gains = np.ones(int(spec.shape[0]) if spec.shape else 1)
        gains.put(quiet, 0, mode="wrap")
    elif spec.dtype is not None and (use := size_use(value, spec.shape, is_float=spec.dtype.kind == "f")):
        hints["size_use"] = use
    elif "mask" in spec.name.lower():
        hints["role"] = "mask"
    elif is_integer:
        hints = _integer_hints(spec, value)
    return dataclasses.replace(spec, settings=settings_of(spec, value), **hints)


def _integer_hints(spec: InputSpec, value: Value) -> dict[str, Any]:
    limits: list[int] = []
    compared: list[Array] = []
    for node, slot in _uses(value):
        other = _constant(node.input(1 - slot)) if slot < 2 else None
        if other is None or not other.const or not other.const.size:
            continue
        if node.op == "Gather" and slot == 1 and -len(other.const.shape) <= (axis := node.attrs.get("axis", 0)):
            limits += other.const.shape[axis:][:1]
        elif node.op == "Equal" and other.const.size <= _SMALL and other.const.numpy_dtype.kind in "iuf":
            compared.append(other.const.array())
    if _POSITIONS.search(spec.name.lower()):
        return {"role": "positions", "limit": min(limits, default=None)}
    if limits:
        return {"limit": min(limits)}
    if compared and compared[0].size > 1:  # a one-hot encoding
        return {"limit": compared[0].size}
    if compared and spec.shape in ((), (1,)):  # a switch, such as a sampling rate
        return {"example": compared[0]}
    return {"role": "length"} if _LENGTHS.search(spec.name.lower()) else {}


def _uses(value: Value) -> Iterator[tuple[Node, int]]:
    """Where a value's elements are read, looking through operators that only move them."""
    uses = list(value.uses)[:_MAX_USES]
    for node, slot in uses:
        yield node, slot
        if node.op in _CARRIERS and node.outputs and (slot == 0 or node.op == "Concat"):
            uses += list(node.output.uses)[: _MAX_USES - len(uses)]


def _constant(value: Value) -> Value | None:
    node = value.made_by("DequantizeLinear", "Cast", "Identity")
    value = node.input(0) if node else value
    return value if value.const else None


def _noise_gains(model: Model) -> dict[Value, list[int]]:
    """The input elements that multiply random noise. Where they are zero, a generative model repeats itself."""
    gains: dict[Value, list[int]] = {}
    noise = [node.output for node in model.graph.nodes if node.op in _NOISE_SOURCES and node.outputs]
    for value in noise:
        for node, slot in value.uses:
            if node.op == "Mul" and node.outputs and slot < 2 and len(noise) < _MAX_USES:
                noise.append(node.output)
                factor, index = node.input(1 - slot), _scalar_index(node.input(1 - slot))
                source = factor.producer.input(0) if factor.producer and index is not None else factor
                gains.setdefault(source, []).append(0 if index is None else int(index.item()))
    return gains


def _scalar_index(value: Value) -> Array | None:
    gather = value.made_by("Gather")
    index = gather.input(1).const if gather else None
    return index.array() if index and index.size == 1 and index.numpy_dtype.kind == "i" else None
