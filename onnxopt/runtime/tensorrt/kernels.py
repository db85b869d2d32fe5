"""The kernels of an engine, read from TensorRT's one-line description of each layer.

That text is no documented interface, so what is not recognized gives None and never an empty list.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass

_LAYER = re.compile(r"Name: (.*?), LayerType: (\w+), Inputs: \[(.*)")
_TENSOR = re.compile(r"Name: ([^{}]*?), (?:Location: \w+, )?Dimensions: \[([-\d, ]*)\]([^{}]*)\}")
_NUMBER = re.compile(r"-?\d{1,18}")
_NODE = re.compile(r"\[ONNX Layer: ([^\x1e\x1f]*?)\](?=[\x1e\x1f]|\[ONNX Layer: |__|\s*$)")
_GENERATED = re.compile(r"__myl_([A-Za-z]+)")
_ELEMENT_BYTES = {"Int64": 8, "INT64": 8, "Int32": 4, "INT32": 4, "Half": 2, "16": 2, "Float": 4, "FP32": 4}
_NOT_KERNELS = frozenset({"shape_call", "signal", "wait", "NoOp", "Constant"})
_COPY_KINDS = frozenset({"Reformat", "Shuffle", "memcpy"})
_COPY_STEPS = frozenset({"Move", "Resh", "Tran", "Slic", "Conc", "Repl"})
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


def read_layers(lines: Iterable[str]) -> Listing | None:
    """The kernels in order, or None if there is none or one line is not understood."""
    layers = []
    for line in lines:
        if not (match := _LAYER.match(line)):
            return None
        layers.append(match.groups())
    kernels = tuple(_kernel(*layer) for layer in layers if layer[1] not in _NOT_KERNELS and layer[1] != _BRANCH)
    return Listing(kernels, any(kind == _BRANCH for _, kind, _ in layers)) if kernels else None


def _kernel(name: str, kind: str, rest: str) -> Kernel:
    tensors, _, metadata = rest.partition(", Metadata: ")
    generated = _GENERATED.match(name)
    steps = re.findall(r"[A-Z][a-z]*", generated[1]) if generated else []
    return Kernel(
        name=name,
        kind=kind,
        nodes=tuple(dict.fromkeys(_NODE.findall(metadata))),
        activation_bytes=_activation_bytes(tensors),
        copy=kind in _COPY_KINDS or (bool(steps) and _COPY_STEPS.issuperset(steps)),
        attention=kind == "kgen" and "_mha" in name.partition("/")[0],
    )


def _activation_bytes(tensors: str) -> int | None:
    inputs, _, outputs = tensors.partition("], Outputs: [")
    total = 0
    for _, dims, details in dict.fromkeys(_TENSOR.findall(inputs.partition("], Constants: [")[0] + outputs)):
        sizes = [int(size) for size in _NUMBER.findall(dims)]
        if min(sizes, default=0) < 0:
            return None
        datatype = details.partition("Datatype: ")[2].partition(",")[0]
        total += math.prod(sizes) * next((size for word, size in _ELEMENT_BYTES.items() if word in datatype), 1)
    return total
