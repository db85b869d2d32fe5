"""Where a model has attention, however it is spelled."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from onnxopt.graph import Model, Node

_PRODUCTS = ("MatMul", "Einsum")
_REACH = 24  # nodes looked at on each side of a Softmax, for its scales, masks, guards and shuffles


def _reaches_product(softmax: Node, neighbours: Callable[[Node], Iterable[Node | None]]) -> bool:
    found = [softmax]
    for node in found:
        if node.op in _PRODUCTS and not any(value.const for value in node.inputs):
            return True
        if node.op not in (*_PRODUCTS, "Gemm", "Conv", "Shape"):
            found += [n for n in dict.fromkeys(neighbours(node)) if n and n not in found][: _REACH - len(found)]
    return False


def attention_nodes(model: Model) -> list[Node]:
    """Each Attention node, and each Softmax between two products of activations."""
    return [
        node
        for node in model.graph.walk()
        if node.op == "Attention"
        or (
            node.op == "Softmax"
            and _reaches_product(node, lambda n: (value.producer for value in n.inputs))
            and _reaches_product(node, lambda n: (reader for value in n.outputs for reader, _ in value.uses))
        )
    ]
