"""Running two models that differ with every value exposed, and then the parts that show the difference."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import onnx

from onnxopt.commands.compare import excerpt, parting
from onnxopt.commands.compare.excerpt import Link
from onnxopt.commands.compare.parting import Trace
from onnxopt.commands.compare.sketch import Sketch, sketch
from onnxopt.graph import Model, Value, load, save
from onnxopt.runtime.comparison import Difference, Tolerance, compare
from onnxopt.runtime.isolation import Child, Progress
from onnxopt.runtime.ort import OrtRunner
from onnxopt.runtime.recording import replay
from onnxopt.runtime.runner import Feed, RunError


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

    def locate(self, folder: Path | None, warnings: list[str]) -> Parting | None:
        """Find the parting, and save an excerpt if there is a folder for it."""
        try:
            a, b = self._trace(self.first, "first"), self._trace(self.second, "second")
            if not (culprits := parting.find(a, b)):
                raise RunError("no node stands out. It may be rounding that builds up, or a constant output.")
        except RunError as error:
            warnings.append(f"Cannot tell where the models part: {error}")
            return None
        saved = None
        try:
            saved = self._excerpt(a, b, culprits, folder) if folder else None
        except RunError as error:
            warnings.append(f"No subgraph was saved: {error}")
        return Parting(_place(culprits[0]), _place(culprits[1]), saved)

    def _trace(self, side: Side, title: str) -> Trace:
        if self.progress:
            self.progress(f"Tracing the {title} model")
        model, exposed = load(side.path), self.scratch / f"{title}.traced.onnx"
        graph = model.graph
        outputs = dict(zip((info.name for info in graph.output_infos), graph.outputs, strict=True))
        values = parting.activations(graph)
        graph.set_outputs(values, [onnx.ValueInfoProto(name=value.name) for value in values])
        save(model, exposed)
        sketches = self.child.call(_sketch_outputs, exposed, side.feed, self.libs)
        return Trace(graph, sketches, [outputs[name] for name in side.failing])

    def _excerpt(self, a: Trace, b: Trace, culprits: tuple[Value, Value], folder: Path) -> Excerpt:
        """The shortest that differs by more than the tolerance when it is run alone."""
        [traced] = self.child.call(replay, self.scratch / "first.traced.onnx", [self.first.feed], False, self.libs)
        values = {**traced, **self.first.feed}
        bounds = excerpt.Bounds(a, b, culprits, values)
        ours, theirs = bounds.starts()
        ours |= {name: Link(name) for name in self.first.feed}
        theirs |= {other: Link(name) for name, other in self.input_names.items() if name in self.first.feed}
        last_resort = Link(self.first.failing[0]), self.second.failing[0]
        for end, other_end in itertools.chain(bounds.ends(), [last_resort]):
            first, second = load(self.first.path), load(self.second.path)
            feed = excerpt.cut(first, ours, end.name, Link(end.name), values)
            more = excerpt.cut(second, theirs, other_end, end, values)
            first.graph.inputs += [excerpt.new_input(name, array) for name, array in more.items() if name not in feed]
            feed |= more
            difference = compare(excerpt.RESULT, self._run(first, feed), self._run(second, feed), self.tolerance)
            if not difference.agrees:
                excerpt.write(folder, first, second, feed)
                return Excerpt(folder, len(first.graph.nodes), len(second.graph.nodes), difference)
        raise RunError("none differs when it is run alone.")

    def _run(self, part: Model, feed: Feed) -> Any:
        """An excerpt's result, whose type it declares from then on."""
        save(part, path := self.scratch / "excerpt.onnx")
        own = {name: feed[name] for value in part.graph.inputs if (name := value.name or "") in feed}
        [outputs] = self.child.call(replay, path, [own], False, self.libs)
        [result] = outputs.values()
        part.graph.output_infos = [excerpt.declaration(excerpt.RESULT, result)]
        return result


def _sketch_outputs(path: Path, feed: Feed, libs: Sequence[Path]) -> dict[str, Sketch]:
    with OrtRunner(path, optimize=False, custom_op_libs=libs) as runner:
        return {name: found for name, value in runner.run(feed).items() if (found := sketch(value))}


def _place(value: Value) -> Place:
    assert value.producer
    return Place(value.producer.name, value.producer.op, value.name or "")
