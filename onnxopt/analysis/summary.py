"""A model in a few numbers."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from onnxopt.graph import Model
from onnxopt.ops.crossing import SHUFFLE_OPS


@dataclass(frozen=True)
class Summary:
    """Subgraphs count too."""

    nodes: int
    shuffles: int
    weight_bytes: int
    operators: dict[str, int]
    """The number of nodes of each operator, most frequent first."""


def summarize(model: Model) -> Summary:
    operators: Counter[str] = Counter()
    weights, graphs = {}, [model.graph]
    for graph in graphs:
        operators.update(node.op for node in graph.nodes)
        for node in (*graph.nodes, graph.sink):
            weights.update({tensor: tensor.nbytes for v in node.inputs if (tensor := v.const or v.default)})
            graphs += node.subgraphs
    by_count = dict(sorted(operators.items(), key=lambda item: (-item[1], item[0])))
    return Summary(operators.total(), sum(operators[op] for op in SHUFFLE_OPS), sum(weights.values()), by_count)


def constant_bytes(model: Model) -> int:
    tensors = {value.const for node in model.graph.walk() for value in node.inputs}
    return sum(tensor.nbytes for tensor in tensors if tensor)
