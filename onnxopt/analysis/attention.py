"""Where a model has attention, however it is spelled."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from onnxopt.graph import Model, Node, Value
from onnxopt.ops.crossing import SHUFFLE_OPS

_PRODUCTS = ("MatMul", "Einsum")
_LONGEST_PATH = 6
_REACH = 24  # nodes looked at on each side of a Softmax, for its scales, masks, guards and shuffles


def _reaches_product(softmax: Node, neighbours: Callable[[Node], Iterable[Node | None]]) -> bool:
    found = [softmax]
    for node in found:
        if node.op in _PRODUCTS and not any(value.const for value in node.inputs):
            return True
        if node.op not in (*_PRODUCTS, "Gemm", "Conv", "Shape"):
            found += [n for n in dict.fromkeys(neighbours(node)) if n and n not in found][: _REACH - len(found)]
    return False


def feeds_attention(value: Value) -> bool:
    """Whether only shuffles, chunks and scales stand between a value and a product of activations."""
    for _ in range(_LONGEST_PATH):
        if not (reader := value.sole_consumer):
            return False
        if reader.op == "MatMul":
            return not any(operand.const for operand in reader.inputs)
        if reader.op not in (*SHUFFLE_OPS, "Split", "Mul", "Div", "Add"):
            return False
        value = reader.output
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
