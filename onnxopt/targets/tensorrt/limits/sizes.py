"""Where TensorRT gets a size from: the host works it out before a run, or the GPU finds it during one."""

from __future__ import annotations

from collections.abc import Iterable

from onnx import TensorProto

from onnxopt.graph import Graph, Node, Value
from onnxopt.ops import Family, operator
from onnxopt.targets.tensorrt.limits.limits import HOST_OPERATORS, SIZE_OPERANDS, is_static

_INTEGERS = (TensorProto.INT32, TensorProto.INT64)
_READ_SHAPES = ("Shape", "Size")


def size_operands(node: Node) -> list[Value]:
    return [value for slot in SIZE_OPERANDS.get(node.op, ()) if (value := node.input(slot))]


def host_values(graph: Graph) -> set[Value]:
    """The values that TensorRT can know before a run: from shapes, constants and integer inputs of fixed size."""
    host = {value for value in graph.inputs if value.default or (value.dtype in _INTEGERS and is_static(value))}
    for node in graph.walk():
        known = all(value.const or value in host for value in node.inputs if value)
        if node.op in _READ_SHAPES or (known and node.op in HOST_OPERATORS):
            host.update(node.outputs)
    return host


def computed_from(sources: Iterable[Value], graph: Graph) -> set[Value]:
    """The sources, and the values in a graph that depend on their elements and not merely on their shapes."""
    reached = set(sources)
    for node in graph.walk():
        if node.op not in _READ_SHAPES and not reached.isdisjoint(node.operands()):
            reached.update(node.outputs)
    return reached


def from_other_inputs(graph: Graph) -> set[Value]:
    """The values that TensorRT would compute on the host if a size needed them, from an input that is no integer.

    It follows a size back through simple operators for as long as the tensors have fixed shapes.
    """
    found = {value for value in graph.inputs if is_static(value) and value.dtype not in _INTEGERS and not value.default}
    for node in graph.sorted():
        is_simple = node.op in HOST_OPERATORS or operator(node).family in (Family.UNARY, Family.BROADCAST)
        has_fixed_shapes = all(is_static(value) for value in (*node.inputs, *node.outputs) if value)
        if is_simple and has_fixed_shapes and not node.subgraphs and not found.isdisjoint(node.inputs):
            found.update(node.outputs)
    return found


class SizeSources:
    """Tells whether TensorRT can get each node's sizes. It waits for a size from the GPU only in the main graph."""

    def __init__(self, graph: Graph) -> None:
        self.host = host_values(graph)
        self._from_other_inputs = from_other_inputs(graph)

    def from_data(self, node: Node) -> list[Value]:
        """The operands from which a node takes sizes that only a run gives."""
        return [value for value in size_operands(node) if not value.const and value not in self.host]

    def problem(self, node: Node, is_in_branch: bool) -> str | None:
        if not (from_data := self.from_data(node)):
            return None
        if not self._from_other_inputs.isdisjoint(from_data):
            return "The size of its result comes from an input that is not of int32 or int64"
        if is_in_branch:
            return "The size of its result depends on data, which TensorRT cannot wait for inside an If"
        if node.op == "Resize":
            return "TensorRT's Resize takes no sizes or scales that depend on data"
        return None
