"""Where TensorRT gets a size from: the host works it out before a run, or the GPU finds it during one."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from onnx import TensorProto

from onnxopt.graph import Graph, Node, Value
from onnxopt.ops import Family, operator

SIZE_OPERANDS: dict[str, tuple[int, ...]] = {
    "ConstantOfShape": (0,), "Expand": (1,), "OneHot": (1,), "Pad": (1,), "Range": (0, 1, 2), "Reshape": (1,),
    "Resize": (2, 3), "Slice": (1, 2, 3, 4), "Split": (1,), "Tile": (1,),
}  # fmt: skip
"""The operands whose elements decide a result's shape, which TensorRT works out on the host before a run."""
HOST_OPERATORS = frozenset({
    "Abs", "Add", "And", "Cast", "Ceil", "Clip", "Concat", "ConstantOfShape", "Div", "Equal", "Expand", "Flatten",
    "Floor", "Gather", "Greater", "GreaterOrEqual", "Identity", "If", "Less", "LessOrEqual", "Max", "Min", "Mod", "Mul",
    "Neg", "Not", "Or", "Pow", "Range", "Reciprocal", "ReduceMax", "ReduceMin", "ReduceProd", "ReduceSum", "Reshape",
    "Round", "ScatterND", "Sign", "Slice", "Split", "Sqrt", "Squeeze", "Sub", "Tile", "Transpose", "Unsqueeze", "Where",
    "Xor",
})  # fmt: skip
_INTEGERS = (TensorProto.INT32, TensorProto.INT64)
READ_SHAPES = ("Shape", "Size")


def is_static(value: Value) -> bool:
    return value.type.shape is not None and all(isinstance(dim, int) for dim in value.type.shape)


def size_operands(node: Node) -> list[Value]:
    return [value for slot in SIZE_OPERANDS.get(node.op, ()) if (value := node.input(slot))]


def host_values(graph: Graph) -> set[Value]:
    """The values that TensorRT can know before a run: from shapes, constants and integer inputs of fixed size."""
    host = {value for value in graph.inputs if value.default or (value.dtype in _INTEGERS and is_static(value))}
    for node in graph.walk():
        known = all(value.const or value in host for value in node.inputs if value)
        if node.op in READ_SHAPES or (known and node.op in HOST_OPERATORS):
            host.update(node.outputs)
    return host


def computed_from(sources: Iterable[Value], graph: Graph) -> set[Value]:
    """The sources, and the values in a graph that depend on their elements and not merely on their shapes."""
    reached = set(sources)
    for node in graph.walk():
        if node.op not in READ_SHAPES and not reached.isdisjoint(node.operands()):
            reached.update(node.outputs)
    return reached


def upstream(value: Value) -> Iterator[Value]:
    """A value and all those whose elements it depends on. The walk ends at a Shape or a Size."""
    seen, pending = set[Value](), [value]
    while pending:
        value = pending.pop()
        if value and not value.const and value not in seen:
            seen.add(value)
            yield value
            if value.producer and value.producer.op not in READ_SHAPES:
                pending += value.producer.operands()


def _from_other_inputs(graph: Graph) -> set[Value]:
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
        self._from_other_inputs = _from_other_inputs(graph)

    def from_data(self, node: Node) -> list[Value]:
        """The operands from which a node takes sizes that depend on data."""
        return [value for value in size_operands(node) if not value.const and value not in self.host]

    def needs_non_integer_input(self, node: Node) -> bool:
        return not self._from_other_inputs.isdisjoint(self.from_data(node))
