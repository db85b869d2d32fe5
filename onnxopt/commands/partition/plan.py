"""Where to cut: the fewest TensorRT pieces, with what TensorRT cannot build between them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

from onnxopt.analysis.groups import Predicate, fusion_groups
from onnxopt.graph import Graph, Node, Value
from onnxopt.targets.tensorrt.limits.size_origins import host_values


@dataclass(frozen=True)
class Part:
    """The plan for one piece. Shape arithmetic is in no piece's `nodes`: each piece that needs it repeats it."""

    tensorrt: bool
    nodes: list[Node]
    inputs: list[Value]
    outputs: list[Value]


def _repeatable(graph: Graph, outside: Collection[Node]) -> set[Node]:
    """Constants and shape arithmetic. Passed between engines, sizes would be inputs that TensorRT must be told of."""
    host, outputs = host_values(graph), set(graph.outputs)
    nodes: set[Node] = set()
    for node in graph.sorted():
        is_derived = node.op in ("Shape", "Size") or all(not v.producer or v.producer in nodes for v in node.inputs)
        is_cheap = all(value.const or value in host for value in node.outputs) and not node.subgraphs
        if is_cheap and is_derived and node not in outside and outputs.isdisjoint(node.outputs):
            nodes.add(node)
    return nodes


def _stages(graph: Graph, outside: Collection[Node], repeatable: set[Node], first: bool) -> list[list[Node]]:
    """Put each node in the earliest stage of its kind. The kinds alternate; `first` says if TensorRT begins."""
    stage_of: dict[Node | None, int] = {}
    stages: list[list[Node]] = []
    for node in graph.sorted():
        stage = max((stage_of.get(value.producer, 0) for value in node.operands()), default=0)
        if node not in repeatable:
            is_tensorrt_stage = (stage % 2 == 0) == first
            if is_tensorrt_stage == (node in outside):
                stage += 1
            stages += [[] for _ in range(stage + 1 - len(stages))]
            stages[stage].append(node)
        stage_of[node] = stage
    return [nodes for nodes in stages if nodes]


def _imports(nodes: list[Node], repeatable: set[Node], graph_inputs: set[Value]) -> list[Value]:
    own, readers = set(nodes), list(nodes)
    found: dict[Value, None] = {}
    for node in readers:
        for value in node.operands():
            if value.producer in repeatable and value.producer not in own:
                assert value.producer
                own.add(value.producer)
                readers.append(value.producer)
            elif value in graph_inputs or (value.producer and value.producer not in own):
                found[value] = None
    return list(found)


def plan(graph: Graph, blocked: Collection[Node], min_size: int) -> list[Part]:
    """Cut a graph whose types have been inferred. A TensorRT piece needs `min_size` nodes of one fusion group."""
    outside = set(blocked)
    repeatable = _repeatable(graph, outside)
    buildable = Predicate(lambda node: node not in outside and node not in repeatable)
    groups = fusion_groups(graph, buildable, min_size=1, recursive=False)
    group_of = {node: index for index, group in enumerate(groups) for node in group.nodes}

    def size(nodes: list[Node]) -> int:
        return max(Counter(group_of[node] for node in nodes if node in group_of).values(), default=0)

    while True:
        stages = min(
            (_stages(graph, outside, repeatable, first) for first in (True, False)),
            key=lambda option: (sum(nodes[0] not in outside for nodes in option), len(option)),
        )
        small = [nodes for nodes in stages if nodes[0] not in outside and size(nodes) < min_size]
        if not small or not outside:
            break
        outside |= set(min(small, key=size))
    graph_inputs = set(graph.inputs)
    imports = [_imports(nodes, repeatable, graph_inputs) for nodes in stages]
    wanted = {*graph.outputs, *(value for values in imports for value in values)}
    parts = [
        Part(nodes[0] not in outside, nodes, inputs, [v for node in nodes for v in node.outputs if v in wanted])
        for nodes, inputs in zip(stages, imports, strict=True)
    ]
    unmade = [v for v in dict.fromkeys(graph.outputs) if not v.producer and (v.const or v.default or not parts)]
    if unmade:  # outputs that no node computes
        parts.append(Part(False, [], [value for value in unmade if value in graph_inputs], unmade))
    return [part for part in parts if part.outputs]
