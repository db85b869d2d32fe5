"""Which blockers `optimize --target tensorrt` removes. Its rewrites are tried on a copy, so no table lists them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from onnxopt.analysis.blockers import Blocker, find_blockers, label
from onnxopt.analysis.shapes import Shapes
from onnxopt.graph import Model
from onnxopt.runtime import ort

OPTIMIZE = "'onnxopt optimize --target tensorrt' rewrites it."


def legalize(model: Model) -> None:
    """Make the rewrites for TensorRT that do not depend on cost. Each new node is named as the one that it replaces."""
    from onnxopt import pipeline  # a build that succeeds never loads the passes
    from onnxopt.pipeline.catalog import PASSES
    from onnxopt.targets.tensorrt.target import TensorRt

    for node in model.graph.walk():
        node.name = label(node)
    unconditional = tuple(name for name, entry in PASSES.items() if not entry.cost_guarded)
    pipeline.run(model, pipeline.Plan(TensorRt.name, unconditional), ort.evaluate)
    Shapes(model)


def with_remedies(blockers: Sequence[Blocker], legalized: Model, *, rtx: bool) -> list[Blocker]:
    """The blockers of a model, of which those that its legalized copy is rid of say so."""
    remaining = find_blockers(legalized, rtx=rtx)
    known = {blocker.node for blocker in blockers}
    still_blocked = {blocker.node for blocker in remaining}
    moved = {blocker.problem for blocker in remaining if blocker.node not in known}  # as out of a local function
    return [
        blocker if blocker.node in still_blocked or blocker.problem in moved else replace(blocker, remedy=OPTIMIZE)
        for blocker in blockers
    ]
