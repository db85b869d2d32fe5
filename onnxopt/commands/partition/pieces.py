"""Pieces as models of their own, declared and sized by what a run shows at the cuts."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper

from onnxopt.commands.partition.plan import Cut
from onnxopt.errors import InputError
from onnxopt.graph import Model, Value, load, save
from onnxopt.runtime.isolation import Child
from onnxopt.runtime.recording import replay
from onnxopt.runtime.runner import Feed
from onnxopt.symbolic import Dim

CUT_SIZE = "cut_size_"


def names(values: Sequence[Value]) -> list[str]:
    return [value.name or "" for value in values]


def observe(
    model: Model, cuts: Sequence[Cut], feeds: Sequence[Feed], libs: Sequence[Path], child: Child, file: Path
) -> list[Feed]:
    """Each feed, together with the values that it makes cross the cuts."""
    graph, crossing = model.graph, list(dict.fromkeys(v for cut in cuts for v in cut.inputs if v.producer))
    if not crossing:
        return list(feeds)
    outputs, infos = list(graph.outputs), graph.output_infos
    graph.set_outputs(crossing, [onnx.ValueInfoProto(name=name) for name in names(crossing)])
    save(model, file)
    graph.set_outputs(outputs, infos)
    return [{**feed, **seen} for feed, seen in zip(feeds, child.call(replay, file, feeds, False, libs), strict=True)]


def size_names(cuts: Sequence[Cut]) -> dict[Dim, str]:
    """A name for each size at a cut that is no number. Equal sizes get one."""
    found: dict[Dim, str] = {}
    numbers = itertools.count()
    for size in (size for cut in cuts for value in cut.inputs if value.producer for size in value.type.shape or ()):
        if not isinstance(size, int) and size not in found:
            is_symbol = size.atom and size.atom.kind == "symbol"
            found[size] = size.atom.name if size.atom and is_symbol else f"{CUT_SIZE}{next(numbers)}"
    return found


def declarations(model: Model, cuts: Sequence[Cut], seen: Feed) -> dict[str, onnx.ValueInfoProto]:
    """The type of every value that crosses a cut."""
    infos = {info.name: info for info in model.graph.output_infos}
    labels: Mapping[Dim, Any] = size_names(cuts)
    for value in (value for cut in cuts for value in cut.inputs if value.producer):
        name, example = value.name or "", seen[value.name or ""]
        if value.type.container:
            infos[name] = helper.make_value_info(name, onnx.TypeProto.FromString(value.type.container))
        elif isinstance(example, np.ndarray):
            shape = (
                [None] * example.ndim if value.type.shape is None else [labels.get(size, size) for size in value.shape]
            )
            infos[name] = helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(example.dtype), shape)
        else:
            raise InputError(
                f"The type of {name!r} is not known, so the model cannot be cut there. "
                "Add the node that makes it, and those that read it, to --exclude."
            )
    return infos


def write(source: Path, cut: Cut, infos: Mapping[str, onnx.ValueInfoProto], destination: Path) -> None:
    """Save what computes a cut's outputs from its inputs."""
    model = load(source)
    graph = model.graph
    defined = (*graph.inputs, *graph.initializers, *(value for node in graph.nodes for value in node.outputs))
    by_name = {value.name: value for value in defined}
    inputs = {by_name[name]: infos.get(name) for name in names(cut.inputs)}
    graph.keep_between(inputs, {by_name[name]: infos[name] for name in names(cut.outputs)})
    save(model, destination)
