"""Removes unused nodes and weights. The engine itself removes only the nodes that a rewrite leaves unused."""

from __future__ import annotations

from onnxopt.graph import Graph
from onnxopt.ops.table import is_removable
from onnxopt.passes.rules import Rewriter


def annotated_names(graph: Graph) -> set[str]:
    """The tensors that quantization annotations name, which tools read although no node does."""
    annotations = graph.shell.quantization_annotation
    return {a.tensor_name for a in annotations} | {e.value for a in annotations for e in a.quant_parameter_tensor_names}


def _sweep(graph: Graph, opset: int) -> int:
    count = 0
    for node in reversed(graph.sorted()):
        if is_removable(node, opset):
            graph.remove(node)
            count += 1
        else:
            count += sum(_sweep(subgraph, opset) for subgraph in node.subgraphs)
    kept = annotated_names(graph)
    for value in [v for v in graph.initializers if v.const and not v.uses and v.name not in kept]:
        del graph.initializers[value]
        count += 1
    return count


def remove_dead(rw: Rewriter) -> int:
    """Drop the standard nodes and the constants that nothing reads. An unknown operator may have side effects."""
    return _sweep(rw.model.graph, rw.opset)
