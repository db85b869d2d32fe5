"""Finds an existing node that computes the same as another, in constant time."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

from onnx import AttributeProto, TensorProto

from onnxopt.graph import Graph, Node, Tensor

_COMMUTATIVE = frozenset({"Add", "Mul", "And", "Or", "Xor", "Equal"})
_FEW_READERS = 8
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


def _signature(node: Node) -> Hashable:
    """Equal for pure nodes that give equal results."""
    operands = [_content(value.const) if value.const else value for value in node.inputs]
    settings = frozenset((name, _attribute(value)) for name, value in node.attrs.items()) if node.attrs else None
    return node.op, frozenset(operands) if node.op in _COMMUTATIVE else tuple(operands), settings, len(node.outputs)


def _scopes(graph: Graph) -> list[Graph]:
    return [graph, *_scopes(graph.owner.graph)] if graph.owner else [graph]


class Twins:
    """Searches the readers of an operand if it has few, and otherwise an index of the nodes seen so far."""

    def __init__(self) -> None:
        self._index: dict[tuple[Graph, Hashable], Node] = {}

    def find(self, node: Node) -> Node | None:
        """Another live node that computes the same as this pure one, and whose results its graph can read."""
        for value in node.inputs:
            if value and not value.const and len(value.uses) <= _FEW_READERS:
                others = [other for other, _ in value.uses if other.op == node.op and other is not node]
                return self._among(others, node, _signature(node)) if others else None
        key = _signature(node)
        listed = (self._index.get((graph, key)) for graph in _scopes(node.graph))
        if (twin := self._among([other for other in listed if other and other is not node], node, key)) is None:
            self._index[node.graph, key] = node
        return twin

    @staticmethod
    def _among(others: Sequence[Node], node: Node, key: Hashable) -> Node | None:
        scopes = _scopes(node.graph)
        visible = (other for other in others if other.alive and other.graph in scopes)
        return next((other for other in visible if _signature(other) == key), None)
