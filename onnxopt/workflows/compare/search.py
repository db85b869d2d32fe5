"""Running two models that differ with every value exposed, and cutting out the part that shows the difference."""

from __future__ import annotations

import io
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper

from onnxopt.errors import InputError
from onnxopt.graph import Graph, Model, Node, Value, atomic_write, load, save
from onnxopt.runtime.comparison import Difference, Tolerance, compare
from onnxopt.runtime.isolation import Child, Progress
from onnxopt.runtime.ort import OrtRunner
from onnxopt.runtime.recording import replay
from onnxopt.runtime.runner import Feed, RunError
from onnxopt.workflows.compare import parting
from onnxopt.workflows.compare.parting import Trace
from onnxopt.workflows.compare.sketch import Sketch, nearest, sketch

_ROUNDINGS = 100  # values this many roundings apart still count as the same, so one can be fed in for the other
_RESULT = "result"


@dataclass(frozen=True)
class Place:
    node: str
    op: str
    value: str


@dataclass(frozen=True)
class Excerpt:
    """A subgraph of each model, with one interface, that differ on the saved inputs."""

    folder: Path
    first_nodes: int
    second_nodes: int
    difference: Difference


@dataclass(frozen=True)
class Parting:
    """The first value in each model that the other fails to reproduce."""

    first: Place
    second: Place
    excerpt: Excerpt | None = None


class Side(NamedTuple):
    path: Path
    feed: Feed
    failing: Sequence[str]


@dataclass(frozen=True)
class Search:
    first: Side
    second: Side
    input_names: Mapping[str, str]
    tolerance: Tolerance
    libs: Sequence[Path]
    child: Child
    scratch: Path
    progress: Progress | None

    def locate(self, folder: Path | None) -> Parting:
        """Find the parting, and save an excerpt if there is a folder for it."""
        a, b = self._trace(self.first, "first"), self._trace(self.second, "second")
        if not (found := parting.find(a, b)):
            raise RunError("no single node stands out, so the difference may be rounding that builds up.")
        return Parting(_place(found[0]), _place(found[1]), self._excerpt(a, b, *found, folder) if folder else None)

    def _trace(self, side: Side, title: str) -> Trace:
        if self.progress:
            self.progress(f"Tracing the {title} model")
        model, exposed = load(side.path), self.scratch / f"{title}.traced.onnx"
        graph = model.graph
        failing = [
            value for value, info in zip(graph.outputs, graph.output_infos, strict=True) if info.name in side.failing
        ]
        values = parting.activations(graph)
        graph.set_outputs(values, [onnx.ValueInfoProto(name=value.name) for value in values])
        save(model, exposed)
        return Trace(graph, self.child.call(_sketch_outputs, exposed, side.feed, self.libs), failing)

    def _excerpt(self, a: Trace, b: Trace, culprit: Value, other_culprit: Value, folder: Path) -> Excerpt:
        """It starts at the last values that agree, and ends at the first that differs and has one layout in both."""
        matches, noise = nearest(a.sketches, b.sketches, ordered=True), _ROUNDINGS * parting.rounding(a, b)
        later, other_later = _downstream(a.graph, culprit), _downstream(b.graph, other_culprit)
        agreeing = {name: match.name for name, match in matches.items() if match.name and match.distance <= noise}
        ours = {name: name for name in (*agreeing, *self.first.feed) if name not in later}
        pairs = {**agreeing, **self.input_names}
        theirs = {pairs[name]: name for name in reversed(ours) if name in pairs}
        ends = [(name, end) for name in later if name in matches and (end := matches[name].name or "") in other_later]
        ends = [ends[(1 << power) - 1] for power in range(len(ends).bit_length())]
        ends.append((a.failing[0].name or "", b.failing[0].name or ""))
        [values] = self.child.call(replay, self.scratch / "first.traced.onnx", [self.first.feed], False, self.libs)
        values |= self.first.feed
        for end, other_end in ends:
            models = load(self.first.path), load(self.second.path)
            feed = _cut(models[0], ours, end, values) | _cut(models[1], theirs, other_end, values)
            declared = {value.name for value in models[0].graph.inputs}
            models[0].graph.inputs += [_input(name, array) for name, array in feed.items() if name not in declared]
            results = [self._run(model, feed) for model in models]
            if not (difference := compare(_RESULT, results[0], results[1], self.tolerance)).agrees:
                _save(folder, *models, feed)
                return Excerpt(folder, len(models[0].graph.nodes), len(models[1].graph.nodes), difference)
        raise RunError("no part of them differs when run alone, so the difference may be rounding that builds up.")

    def _run(self, excerpt: Model, feed: Feed) -> Any:
        """An excerpt's result, whose type it declares from then on."""
        save(excerpt, path := self.scratch / "excerpt.onnx")
        own = {name: feed[name] for value in excerpt.graph.inputs if (name := value.name or "") in feed}
        [outputs] = self.child.call(replay, path, [own], False, self.libs)
        [result] = outputs.values()
        excerpt.graph.output_infos = [_declaration(_RESULT, result)]
        return result


def _sketch_outputs(path: Path, feed: Feed, libs: Sequence[Path]) -> dict[str, Sketch]:
    with OrtRunner(path, optimize=False, custom_op_libs=libs) as runner:
        return {name: found for name, value in runner.run(feed).items() if (found := sketch(value))}


def _place(value: Value) -> Place:
    assert value.producer
    return Place(value.producer.name, value.producer.op, value.name or "")


def _downstream(graph: Graph, start: Value) -> dict[str, None]:
    """The names of a value and of all that is computed from it, in order."""
    reached = {start: None}
    for node in graph.sorted():
        if any(value in reached for value in node.operands()):
            reached |= dict.fromkeys(node.outputs)
    return {value.name: None for value in reached if value.name}


def _cut(model: Model, starts: Mapping[str, str], end: str, values: Feed) -> dict[str, Any]:
    """Keep what computes `end` from the nearest of `starts`, which maps names to their keys in `values`.

    Returns the feed that is then needed.
    """
    graph = model.graph
    defined = (*graph.inputs, *graph.outputs, *(value for node in graph.nodes for value in node.outputs))
    last = next(value for value in defined if value.name == end)
    graph.set_outputs([last], [onnx.ValueInfoProto(name=_RESULT)])
    inputs: dict[str, Value] = {}
    kept: dict[Node, None] = {}
    pending = [last]
    while pending:
        value = pending.pop()
        if (name := starts.get(value.name or "")) and not (value is last and value.producer):
            graph.replace(value, inputs.setdefault(name, _input(name, values[name])))
        elif value.producer and value.producer not in kept:
            kept[value.producer] = None
            pending += value.producer.operands()
    for node in [node for node in graph.nodes if node not in kept]:
        graph.remove(node)
    defaults = [value for value in graph.inputs if value.uses]
    graph.inputs, graph.initializers = [*inputs.values(), *defaults], dict.fromkeys(defaults)
    return {name: values[name] for name in inputs}


def _declaration(name: str, array: Any) -> onnx.ValueInfoProto:
    if not isinstance(array, np.ndarray):
        raise RunError(f"{name!r} is not a tensor, so it cannot be saved.")
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)


def _input(name: str, array: Any) -> Value:
    value = Value(name)
    value.info = _declaration(name, array)
    return value


def _save(folder: Path, first: Model, second: Model, feed: Mapping[str, Any]) -> None:
    targets = [folder / "first.onnx", folder / "second.onnx"]
    if any(model.path and model.path.resolve() == target.resolve() for model in (first, second) for target in targets):
        raise InputError(f"Saving in {folder} would overwrite a model that is being compared. Choose another folder.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot make {folder}: {error.strerror}. Choose another place.") from error
    with atomic_write(folder / "inputs.npz") as stream, zipfile.ZipFile(stream, "w") as archive:
        for name, array in feed.items():  # np.savez would take some names for its own keywords
            np.save(buffer := io.BytesIO(), array.astype(str) if array.dtype == object else array)
            archive.writestr(f"{name}.npy", buffer.getvalue())
    save(first, targets[0], external_data=False)
    save(second, targets[1], external_data=False)
