"""Follows each output back to the layer that makes it, to find its channel axis and whether it may hold logits.

In a detector's head

    Conv [1,255,20,20] -> Reshape [1,3,85,20,20] -> Transpose [1,3,20,20,85] -> Sigmoid -> Reshape [1,1200,85]

the convolution's filters are split into 3 anchors of 85 numbers, and those 85 end up on the last axis.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from onnxopt.analysis.shapes import Shapes
from onnxopt.graph import Model, Node, NotConstant, UnknownRank, Value
from onnxopt.layout.labels import Blocked
from onnxopt.layout.output_facts import OutputFacts
from onnxopt.layout.spans import locate
from onnxopt.ops import Family, Linearity, axis_of, operator, permutation
from onnxopt.symbolic import product

_UNKNOWN = OutputFacts()
_KEEPS_LOGITS = frozenset({
    "Add", "BatchNormalization", "Cast", "CastLike", "Clip", "Concat", "DepthToSpace", "DequantizeLinear", "Div",
    "Dropout", "Expand", "GatherElements", "GatherND", "Identity", "If", "Max", "Mean", "Min", "Mul", "Neg", "Pad",
    "QuantizeLinear", "ScatterElements", "ScatterND", "Split", "Sub", "Sum", "Tile", "Where",
})  # fmt: skip
"""Logits are still logits after these, and after the operators that the table calls linear."""
_RECTIFIERS = ("Relu", "LeakyRelu")
_MAKES_PROBABILITIES = ("Sigmoid", "HardSigmoid", "Softmax")
_READS_NO_VALUES = ("Shape", "Size", "ArgMax", "ArgMin")
_MOST_JOINED_CHANNELS = 16


def output_facts(model: Model) -> dict[str, OutputFacts]:
    """For each output of a typed model."""
    nodes = list(model.graph.walk())
    known: dict[Value, OutputFacts] = {}
    inner_layers = _nodes_before_a_layer(nodes)

    def describe(graph_nodes: Sequence[Node]) -> None:
        for node in graph_nodes:
            for subgraph in node.subgraphs:
                describe(subgraph.sorted())
            for slot, value in enumerate(node.outputs):
                facts = _layer_facts(node) if _is_layer(node) else _passed_on(node, slot, known)
                if node in inner_layers and _is_layer(node):
                    facts = facts._replace(may_be_logits=False)  # such as a key or a value that attention reads
                known[value] = facts

    describe(model.graph.sorted())
    outputs = zip(model.graph.output_infos, model.graph.outputs, strict=True)
    return {info.name: known.get(value, _UNKNOWN) for info, value in outputs}


def _is_layer(node: Node) -> bool:
    """It includes the quantized and fused forms, such as QLinearConv and MatMulNBits."""
    return any(word in node.op for word in ("Conv", "MatMul", "Gemm", "Einsum"))


def _nodes_before_a_layer(nodes: Sequence[Node]) -> set[Node]:
    """The nodes whose results reach a later layer."""
    found: set[Node] = set()
    for node in reversed(nodes):
        readers = (reader for value in node.outputs for reader in value.consumers)
        if any(_is_layer(reader) or (reader in found and reader.op not in _READS_NO_VALUES) for reader in readers):
            found.add(node)
    return found


def _layer_facts(node: Node) -> OutputFacts:
    shape = node.output.type.shape
    if node.op == "Einsum" or ("Conv" in node.op and not shape):
        return OutputFacts(may_be_logits=True)
    axis = 1 - len(shape) if shape and "Conv" in node.op else -1
    return _with_axis(OutputFacts(may_be_logits=True), node.output, axis)


def _with_axis(facts: OutputFacts, value: Value, axis: int | None) -> OutputFacts:
    shape = value.type.shape
    if axis is not None and shape is not None and -axis > len(shape):
        return facts._replace(channel_axis=None, has_one_channel=not shape)
    if axis is not None and shape is not None:
        return facts._replace(channel_axis=axis, has_one_channel=shape[axis] == 1)
    return facts._replace(channel_axis=axis)


def _passed_on(node: Node, slot: int, known: dict[Value, OutputFacts]) -> OutputFacts:
    """The facts of a node's result, from those of its data."""
    result = node.outputs[slot]
    sources = [(value, known[value]) for value in _data(node, slot) if known.get(value, _UNKNOWN) != _UNKNOWN]
    sources.sort(key=lambda source: source[1].channel_axis is None or source[1].has_one_channel)
    source, facts = sources[0] if sources else (result, _UNKNOWN)
    is_linear = operator(node).linearity > Linearity.NONE and node.op not in _RECTIFIERS
    keeps_values = is_linear or node.op in _KEEPS_LOGITS
    is_gated_or_normalized = node.op in ("Mul", "Div") and len(sources) > 1
    has_probabilities = keeps_values and any(each.has_probabilities for _, each in sources)
    keeps_logits = keeps_values and not has_probabilities and not is_gated_or_normalized
    facts = facts._replace(
        may_be_logits=node.op == "LogSoftmax" or (keeps_logits and facts.may_be_logits),
        has_probabilities=has_probabilities or node.op in _MAKES_PROBABILITIES,
    )
    axis = None
    with contextlib.suppress(Blocked, NotConstant, UnknownRank):
        axis = _moved_axis(node, source, result, facts)
    return _with_axis(facts, result, axis)


def _data(node: Node, slot: int) -> Sequence[Value]:
    if node.op == "If":
        return [branch.outputs[slot] for branch in node.subgraphs]
    if node.op == "Where":
        return node.inputs[1:]
    if node.op == "Concat" or operator(node).family is Family.BROADCAST:
        return node.inputs
    return () if node.subgraphs or node.op in _READS_NO_VALUES else node.inputs[:1]


def _moved_axis(node: Node, source: Value, result: Value, facts: OutputFacts) -> int | None:
    """Where the source's channel axis is in the result."""
    axis, row = facts.channel_axis, operator(node)
    if node.op in ("Softmax", "LogSoftmax"):
        return axis_of(node, -1 if node.graph.opset >= 13 else 1) - result.rank
    if node.op == "Concat" and facts.has_one_channel:
        joined = axis_of(node, 0) - result.rank
        size = result.shape[joined]
        return joined if isinstance(size, int) and size <= _MOST_JOINED_CHANNELS else axis
    if axis is None or row.family in (Family.UNARY, Family.BROADCAST):
        return axis
    if node.op == "Transpose":
        return permutation(node).index(source.rank + axis) - source.rank
    if row.family is Family.SHUFFLE:
        return None if facts.has_one_channel else _reshaped_axis(source, result, axis)
    if source.rank == result.rank:
        return axis
    if not row.axes:
        return None
    operands = row.axes(node).signature.operands
    before, after = operands[0], operands[len(node.inputs)]
    if not before or not after or before.labels[axis] not in after.labels:
        return None
    return after.labels.index(before.labels[axis]) - result.rank


def _reshaped_axis(source: Value, result: Value, axis: int) -> int:
    """Where the channel axis is after a reshape. If it is split into several axes, this is the last of them."""
    stride = product(source.shape[source.rank + axis + 1 :])
    return locate(result.shape, source.shape[axis], stride).axes[-1] - result.rank


def empty_outputs(model: Model) -> set[str]:
    """Those that are empty whatever the inputs are, in the whole model or in one of its branches.

    A merged decoder gives such placeholders for the part of its cache that a step leaves alone.
    """
    Shapes(model)
    outputs = zip(model.graph.output_infos, model.graph.outputs, strict=True)
    return {info.name for info, value in outputs if _is_empty(value)}


def _is_empty(value: Value) -> bool:
    while identity := value.made_by("Identity"):
        value = identity.inputs[0]
    if branching := value.made_by("If"):
        return any(_is_empty(branch.outputs[branching.outputs.index(value)]) for branch in branching.subgraphs)
    return 0 in (value.type.shape or ())
