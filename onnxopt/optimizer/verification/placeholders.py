"""Outputs that are empty by design. A merged decoder gives such for the part of its cache that a step leaves alone."""

from __future__ import annotations

from pathlib import Path

from onnxopt import graph
from onnxopt.analysis.shapes import Shapes


def placeholders(path: Path) -> set[str]:
    """The outputs that are empty whatever the inputs are, in the whole model or in one of its branches."""
    Shapes(model := graph.load(path))
    outputs = zip(model.graph.output_infos, model.graph.outputs, strict=True)
    return {info.name for info, value in outputs if _is_empty(value)}


def _is_empty(value: graph.Value) -> bool:
    while identity := value.made_by("Identity"):
        value = identity.inputs[0]
    if branching := value.made_by("If"):
        return any(_is_empty(branch.outputs[branching.outputs.index(value)]) for branch in branching.subgraphs)
    return 0 in (value.type.shape or ())
