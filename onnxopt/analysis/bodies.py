"""Expands a call of a fused operator by its definition, for analyses to read."""

from __future__ import annotations

import functools

import onnx

from onnxopt.analysis.shapes import Shapes
from onnxopt.graph import Graph, Journal, Model, Node
from onnxopt.ops.definitions.library import is_defined


@functools.cache
def _shapes_at(opset: int) -> Shapes:
    shell = onnx.ModelProto(opset_import=[onnx.helper.make_opsetid("", opset)])
    return Shapes(Model(Graph(Journal()), shell))


def body_of(call: Node) -> Graph | None:
    """The typed body of a call whose inputs are typed, if a definition covers it. See `Shapes.body`."""
    return _shapes_at(call.graph.opset).body(call) if is_defined(call.op) else None


def parts_of(call: Node) -> list[Node]:
    """The nodes of a call's body. None at all for an operator that has no definition."""
    body = body_of(call)
    return list(body.sorted()) if body else []
