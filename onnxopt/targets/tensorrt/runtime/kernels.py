"""The kernels of an engine, read from TensorRT's description of each layer.

RTX describes a layer in a line of its log, which is no documented interface. Classic TensorRT does so in the JSON of
its inspector. What is not recognized gives None and never an empty list.
"""

from __future__ import annotations

import json
import math
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

_LAYER = re.compile(r"Name: (.*?), LayerType: (\w+), Inputs: \[(.*)")
_TENSOR = re.compile(r"Name: ([^{}]*?), (?:Location: \w+, )?Dimensions: \[([-\d, ]*)\]([^{}]*)\}")
_NUMBER = re.compile(r"-?\d{1,18}")
_NODE = re.compile(r"\[ONNX Layer: ([^\x1e\x1f]*?)\](?=[\x1e\x1f]|\[ONNX Layer: |__|\s*$)")
_GENERATED = re.compile(r"__myl_([A-Za-z]+)")
_ELEMENT_TYPE = re.compile(r"\b(?:U?Int|FP|BF|BFloat)(\d\d?)\b|\b(Half|Float)\b", re.IGNORECASE)
_NAMED_BITS = {"half": 16, "float": 32}
_NOT_KERNELS = frozenset({"shape_call", "signal", "wait", "NoOp", "Constant"})
_COPY_KINDS = frozenset({"Reformat", "Shuffle", "Slice", "Concatenation", "memcpy"})
_COPY_STEPS = frozenset({"Move", "Resh", "Tran", "Slic", "Conc", "Repl", "Mov", "Res", "Tra", "Sli", "Con", "Rep"})
"""A generated kernel is named after its steps, which edition 10 cuts to three letters."""
_BRANCH = "cjmp"


@dataclass(frozen=True)
class Kernel:
    """One launch on the GPU."""

    name: str
    kind: str
    nodes: tuple[str, ...]
    """The ONNX nodes that TensorRT says it came from."""
    activation_bytes: int | None
    """What it reads and writes, weights aside. None if a size is only known at run time."""
    copy: bool
    """It moves data and computes nothing."""
    attention: bool
    """It is a whole fused attention."""


@dataclass(frozen=True)
class Listing:
    kernels: tuple[Kernel, ...]
    branches: bool
    """A loop or branch is listed once however often it runs, so the list is not the launches of one run."""


def layer_lines(log: str) -> list[str]:
    """The lines of a log that describe layers. Node names are joined by characters that `splitlines` breaks at."""
    return [line for line in log.split("\n") if line.startswith("Name: ") and ", LayerType: " in line]


class _Tensor(NamedTuple):
    name: str
    dims: tuple[int, ...]
    datatype: str


class _Layer(NamedTuple):
    name: str
    kind: str
    inputs: Sequence[_Tensor]
    outputs: Sequence[_Tensor]
    metadata: str
    lists_weights: bool
    """Whether its weights are among its inputs."""


def read_layers(lines: Iterable[str], inputs: Collection[str] = ()) -> Listing | None:
    """The kernels in order, or None if there is none or one line is not understood. `inputs` are the engine's."""
    try:
        layers = [_from_json(line) if line.startswith("{") else _from_log(line) for line in lines]
    except (ValueError, LookupError, TypeError):
        return None
    activations = {*inputs, *(tensor.name for layer in layers if layer.kind != "Constant" for tensor in layer.outputs)}
    launches = [layer for layer in layers if layer.kind not in _NOT_KERNELS and layer.kind != _BRANCH]
    kernels = tuple(_kernel(layer, activations) for layer in launches)
    return Listing(kernels, any(layer.kind == _BRANCH for layer in layers)) if kernels else None


def _from_log(line: str) -> _Layer:
    if not (match := _LAYER.match(line)):
        raise ValueError(line)
    name, kind, rest = match.groups()
    tensors, _, metadata = rest.partition(", Metadata: ")
    operands, _, outputs = tensors.partition("], Outputs: [")
    inputs, has_constants, _ = operands.partition("], Constants: [")
    return _Layer(name, kind, _logged_tensors(inputs), _logged_tensors(outputs), metadata, not has_constants)


def _logged_tensors(text: str) -> list[_Tensor]:
    return [
        _Tensor(name, tuple(map(int, _NUMBER.findall(dims))), details.partition("Datatype: ")[2].partition(",")[0])
        for name, dims, details in _TENSOR.findall(text)
    ]


def _from_json(line: str) -> _Layer:
    """Edition 10 gives a tensor's type and format in one field, and edition 11 in two."""
    layer = json.loads(line)
    inputs, outputs = (
        [_Tensor(t["Name"], tuple(t["Dimensions"]), t.get("Datatype") or t["Format/Datatype"]) for t in layer[side]]
        for side in ("Inputs", "Outputs")
    )
    return _Layer(
        layer["Name"], layer["LayerType"], inputs, outputs, layer.get("Metadata", ""), "Constants" not in layer
    )


def _kernel(layer: _Layer, activations: Collection[str]) -> Kernel:
    generated = _GENERATED.match(layer.name)
    steps = re.findall(r"[A-Z][a-z]*", generated[1]) if generated else []
    inputs = [tensor for tensor in layer.inputs if not layer.lists_weights or tensor.name in activations]
    return Kernel(
        name=layer.name,
        kind=layer.kind,
        nodes=tuple(dict.fromkeys(_NODE.findall(layer.metadata))),
        activation_bytes=_total_bytes({*inputs, *layer.outputs}),
        copy=layer.kind in _COPY_KINDS or (bool(steps) and _COPY_STEPS.issuperset(steps)),
        attention=layer.kind == "kgen" and "_mha" in layer.name.partition("/")[0],
    )


def _total_bytes(tensors: Collection[_Tensor]) -> int | None:
    if any(size < 0 for tensor in tensors for size in tensor.dims):
        return None
    return sum(math.prod(tensor.dims) * _bits(tensor.datatype) for tensor in tensors) // 8


def _bits(datatype: str) -> int:
    if not (match := _ELEMENT_TYPE.search(datatype)):
        return 8
    return int(match[1]) if match[1] else _NAMED_BITS[match[2].lower()]
