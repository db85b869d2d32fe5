"""The passes, cost model and precisions of this target."""

from __future__ import annotations

from collections.abc import Mapping

from onnxopt.analysis import availability
from onnxopt.analysis.cost import CostModel
from onnxopt.graph import Graph, Node
from onnxopt.targets.ort_cuda import cost, patterns
from onnxopt.targets.target import Target


class OrtCuda(Target):
    name = "ort-cuda"
    cost_model = CostModel(gpu=cost.Pricer)
    runtimes = (availability.cpu_provider,)  # which takes over whatever the CUDA provider lacks
    backends = ("ort-cuda",)

    def pinned(self, graph: Graph) -> Mapping[Node, str]:
        pinned = {}
        for node in graph.walk():
            if node.op == "Softmax":
                pinned.update(dict.fromkeys(patterns.attention_around(node), "Attention"))
            elif patterns.is_residual_before_norm(node):
                pinned[node] = "SkipLayerNormalization"
        reasons = {node: f"the runtime would no longer fuse this {name}" for node, name in pinned.items()}
        return {**reasons, **super().pinned(graph)}


TARGET = OrtCuda
