"""Finding the node that already computes something, in constant time."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from onnx import AttributeProto, TensorProto

from onnxopt.graph import Graph, Node, Tensor, Value

_COMMUTATIVE = frozenset({"Add", "Mul", "And", "Or", "Xor", "Equal"})
_BY_CONTENT_UP_TO = 64  # elements; a larger constant is known by its identity


def _content(tensor: Tensor) -> Hashable:
    if tensor.size > _BY_CONTENT_UP_TO or tensor.dtype == TensorProto.STRING:
        return tensor
    return tensor.dtype, tensor.shape, tensor.array().tobytes()


def _attribute(value: Any) -> Any:
    if isinstance(value, Tensor):
        return _content(value)
    if isinstance(value, AttributeProto):
        return value.SerializeToString(deterministic=True)
    return value.hex() if isinstance(value, float) else value


def signature(op: str, inputs: Sequence[Value], attrs: Mapping[str, Any], outputs: int = 1) -> Hashable:
    """Equal for pure nodes that give equal results."""
    operands = [_content(value.const) if value.const else value for value in inputs]
    settings = frozenset((name, _attribute(value)) for name, value in attrs.items()) if attrs else None
    return op, frozenset(operands) if op in _COMMUTATIVE else tuple(operands), settings, outputs


def signature_of(node: Node) -> Hashable:
    return signature(node.op, node.inputs, node.attrs, len(node.outputs))


class Twins:
    """Nodes by signature. An entry is checked when it is found, as the node may have died or been rewired since."""

    def __init__(self) -> None:
        self._nodes: dict[tuple[Graph, Hashable], tuple[Node, list[Value]]] = {}

    def add(self, node: Node, key: Hashable) -> None:
        self._nodes[node.graph, key] = node, list(node.inputs)

    def find(self, graph: Graph | None, key: Hashable) -> Node | None:
        """A live node with this signature whose results the graph can read."""
        while graph is not None:
            if entry := self._nodes.get((graph, key)):
                node, inputs = entry
                if node.alive and (node.inputs == inputs or signature_of(node) == key):
                    return node
            graph = graph.owner.graph if graph.owner else None
        return None
