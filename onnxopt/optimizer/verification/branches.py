"""Feeds for the branches of a model that other feeds leave out, and the names of those that remain."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from onnx import TensorProto

from onnxopt import graph, pipeline
from onnxopt.data import sizes_of
from onnxopt.data.generator import InputGenerator
from onnxopt.data.switches import condition_of
from onnxopt.graph import Builder, Model, label
from onnxopt.runtime import coverage, ort
from onnxopt.runtime.isolation import Child, Progress
from onnxopt.runtime.recording import Case, Recording, rerun
from onnxopt.runtime.runner import Feed, RunError

_SIDES = {"then_branch": "then", "else_branch": "else"}


def has_branches(model: Model) -> bool:
    return _has_branching_functions(model) or any(node.op == "If" for node in model.graph.walk())


def _has_branching_functions(model: Model) -> bool:
    nodes = (node for function in model.shell.functions for node in function.node)
    return any(attribute.HasField("g") for node in nodes for attribute in node.attribute)


def explore(
    path: Path, generator: InputGenerator, given: Sequence[Feed], child: Child, progress: Progress | None = None
) -> tuple[list[Feed], list[str]]:
    """More feeds, and the branches that still do not run. If the search fails, it cannot vouch for any."""
    model = graph.load(path)
    if _has_branching_functions(model):
        pipeline.run(model, pipeline.Plan(passes=("inline",)), ort.evaluate)
    names: list[str] = []
    conditions, markers = [], set()
    for node in [node for node in model.graph.walk() if node.op == "If"]:
        condition = condition_of(node, model)
        for attribute, side in _SIDES.items():
            builder = Builder(node.attrs[attribute], model.opset)
            marker = builder.node("Neg", [builder.scalar(0, TensorProto.FLOAT)], 1, {})
            marker.name = coverage.MARKER.format(len(names))
            markers.add(marker)
            names.append(f"the {side} branch of {label(node)!r}")
            conditions.append(condition)
    for index, node in enumerate(model.graph.walk()):
        if node not in markers:  # older runtimes copy a name into the profile's JSON as it is
            node.name = f"node{index}"
    with tempfile.TemporaryDirectory(prefix="onnxopt-") as scratch:
        graph.save(model, marked := Path(scratch, "marked.onnx"))
        try:
            found, missed = child.call(coverage.explore, marked, generator, conditions, given, progress=progress)
        except RunError:
            return [], names
    return found, [names[index] for index in missed]


def with_feeds(
    recording: Recording, path: Path, generator: InputGenerator, more: Sequence[Feed], child: Child
) -> Recording:
    """The recording, and the model's runs on those of some more feeds that it accepts."""
    cases, unstable = list(recording.cases), list(recording.unstable)
    for feed in more:
        with contextlib.suppress(RunError):
            outputs, random = child.call(rerun, path, feed, generator)
            cases.append(Case(feed, outputs, sizes_of(generator.specs, feed), generated=True))
            unstable += random
    return replace(recording, cases=cases, unstable=list(dict.fromkeys(unstable)))


def with_every_branch(
    recording: Recording, path: Path, generator: InputGenerator, child: Child, progress: Progress | None = None
) -> Recording:
    more, missed = explore(path, generator, [case.feed for case in recording.cases], child, progress)
    return with_feeds(replace(recording, branches_not_run=missed), path, generator, more, child)
