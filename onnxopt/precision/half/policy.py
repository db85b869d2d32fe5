"""Which nodes compute in 16 bits, and why the others stay in fp32."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from onnx import TensorProto

from onnxopt.analysis import walks
from onnxopt.analysis.bodies import parts_of
from onnxopt.graph import Model, Node, Tensor, Value
from onnxopt.ops.axes.description import is_block_quantized
from onnxopt.passes.invariants.loading import would_crash_in_fp16
from onnxopt.precision.half.centring import LARGE_MEAN
from onnxopt.precision.half.formats import Format
from onnxopt.precision.half.growth import GROWS, growing_ends
from onnxopt.precision.half.masks import MAKES_MASKS, only_softmaxed, run_time_masks
from onnxopt.precision.half.paths import CONTRACTIONS, computed_from_shapes, moves
from onnxopt.precision.half.ranges import Range
from onnxopt.precision.half.recast import FLOAT, READS_ANY_TYPE, Edge, Mask, data_slots, gaps_opened
from onnxopt.precision.half.structure import POSITIONS, integer_arithmetic, protected

_HEAVY_CONSTANT = 1 << 14  # elements
_QUANTIZED = "it belongs to a quantized group"
_EIGHT_BITS = (TensorProto.INT8, TensorProto.UINT8)
_QUANTIZING = ("QuantizeLinear", "DynamicQuantizeLinear")
_SENSITIVE = {
    **dict.fromkeys(("Range", "GridSample", "AffineGrid", "RoiAlign", "NonMaxSuppression"), POSITIONS),
    **dict.fromkeys((*_QUANTIZING, "DequantizeLinear"), _QUANTIZED),
    **dict.fromkeys(("BitCast", "CastLike"), "its meaning depends on its operand's type"),
    **dict.fromkeys(("RandomNormalLike", "RandomUniformLike"), "16 bits would round some random numbers to 0 or 1"),
}


@dataclass(frozen=True)
class Policy:
    candidates: tuple[Node, ...]
    """The nodes that may compute in 16 bits, in order."""
    kept: Mapping[Node, str]
    """Those that may not, with the reason. Arithmetic on shapes, integers and constants stays unlisted."""
    masks: Mapping[Edge, Mask]
    """Operands whose huge negative elements only ever give Softmax a zero."""


def _finite_range(tensor: Tensor) -> Range:
    array = tensor.array()
    finite = np.isfinite(array)
    return float(array.min(initial=0, where=finite)), float(array.max(initial=0, where=finite))


def _floats(node: Node) -> list[Value]:
    return [*(node.inputs[slot] for slot in data_slots(node)), *(v for v in node.outputs if v.dtype == FLOAT)]


def _unpacks_weights(node: Node) -> bool:
    """Whether it dequantizes weights in blocks. That takes the product's type, or a Cast would prevent fusion."""
    return any(map(is_block_quantized, node.outputs))


def _quantizes_within(node: Node) -> bool:
    """Whether a fused operator has activations of 8 bits, whose scales its kernel takes only in fp32."""
    parts = parts_of(node)
    is_fed_integers = any(value.dtype in _EIGHT_BITS and not value.const for value in node.inputs)
    return bool(parts) and (is_fed_integers or any(part.op in _QUANTIZING for part in parts))


class _Classifier:
    """Visits the nodes in order, and tracks which values may be too large for 16 bits."""

    def __init__(self, model: Model, to: Format, ranges: Mapping[Value, Range]) -> None:
        self.order, self.opset, self.to, self.ranges = list(model.graph.walk()), model.opset, to, dict(ranges)
        self.softmaxed = only_softmaxed(self.order)
        self.from_shapes = computed_from_shapes(self.order)
        self.protected = protected(self.order)
        if to.dtype == TensorProto.BFLOAT16:  # it has the range of fp32
            self.protected = {node: reason for node, reason in self.protected.items() if reason != GROWS}
        self.masks = run_time_masks(self.order, self.from_shapes, self.softmaxed)
        self.huge: set[Value] = set()
        """What a huge constant can make huge, whether or not it did on the example inputs."""

    def range(self, value: Value) -> Range:
        if value not in self.ranges and value.const:
            self.ranges[value] = _finite_range(value.const)
        return self.ranges.get(value, (0, 0))

    def is_huge(self, value: Value) -> bool:
        low, high = self.range(value)
        return value in self.huge or max(-low, high) > self.to.ceiling

    def is_mask(self, node: Node, slot: int) -> bool:
        value = node.inputs[slot]
        if (node, slot) in self.masks.shifted:
            return True
        return (node, slot) in self.softmaxed and self.is_huge(value) and self.range(value)[1] <= self.to.ceiling

    def learn(self, node: Node) -> None:
        if node.op == "ConstantOfShape" and (fill := node.attrs.get("value")) and fill.dtype == FLOAT:
            self.ranges[node.output] = _finite_range(fill)
        operands = (node.inputs[slot] for slot in data_slots(node))
        if (moves(node) or node.op in MAKES_MASKS) and any(map(self._holds_mask_fill, operands)):
            self.huge.update(node.outputs)

    def _holds_mask_fill(self, value: Value) -> bool:
        is_fixed = value.const is not None or value in self.from_shapes
        return value in self.huge or (is_fixed and self.range(value)[0] < -self.to.ceiling)

    def objection(self, node: Node) -> str | None:
        """Why a node must stay in fp32."""
        if node.op in _SENSITIVE and not _unpacks_weights(node):
            return _SENSITIVE[node.op]
        if _quantizes_within(node):
            return _QUANTIZED
        if gaps := gaps_opened(node, FLOAT, self.to.dtype, self.opset, self.to.runtimes):
            return min(gaps)
        if any(value.made_by("DequantizeLinear") and not is_block_quantized(value) for value in node.inputs):
            return _QUANTIZED
        if self.to.dtype == TensorProto.FLOAT16 and would_crash_in_fp16(node):
            return "in fp16 it would crash ONNX Runtime as it loads the model"
        if node in self.protected:
            return self.protected[node]
        if node in self.masks.stacked:
            return "it applies masks that may hide a whole row, whose scores 16 bits would round in another way"
        masks = {node.inputs[slot] for slot in data_slots(node) if self.is_mask(node, slot)}
        for value in _floats(node):
            low, high = self.range(value)
            if value in masks or (masks and value.producer is node and high <= self.to.ceiling):
                continue
            if self.is_huge(value):
                return f"it has values beyond {self.to.ceiling:.5g}"
            if 0 < max(-low, high) < self.to.tiny:
                return f"it has values that are all below {self.to.tiny:.2g}"
            if node.op == "Cast" and node.inputs[0].dtype != FLOAT and max(-low, high) > self.to.whole:
                return POSITIONS
        return None


def assess(model: Model, to: Format, ranges: Mapping[Value, Range], held: Mapping[Node, str] = {}) -> Policy:
    """Decide which nodes of a typed model may use 16 bits, given the ranges on the samples. `held` ones may not."""
    classifier = _Classifier(model, to, ranges)
    on_integers = integer_arithmetic(classifier.order, classifier.from_shapes)
    candidates: list[Node] = []
    kept: dict[Node, str] = {}
    for node in classifier.order:
        classifier.learn(node)
        is_fixed = classifier.from_shapes.issuperset(node.outputs) and not _unpacks_weights(node)
        if node.subgraphs or not _floats(node) or is_fixed:
            continue
        if node.op in READS_ANY_TYPE and node.output.dtype != FLOAT:
            continue
        if not all(value.dtype for value in (*node.inputs, *node.outputs) if value and value.name != ""):
            kept[node] = "the type of one of its values is unknown"
        elif reason := held.get(node) or classifier.objection(node):
            kept[node] = reason
        elif node not in on_integers and node not in classifier.masks.makers:
            candidates.append(node)
    edges = [(node, slot) for node in candidates for slot in data_slots(node) if classifier.is_mask(node, slot)]
    masks = {edge: classifier.masks.shifted.get(edge, Mask.CLAMPED) for edge in edges}
    return Policy(tuple(candidates), kept, masks)


def fragile_ends(model: Model, rules: Policy, to: Format) -> dict[str, str]:
    """The fp32 inputs and outputs that must not take the 16-bit type, by name, each with what it may hold."""
    main, contents = model.graph, {POSITIONS: "positions", LARGE_MEAN: "a large mean"}
    fragile = {
        value: contents[reason]
        for value in main.inputs
        for reader in value.consumers
        if (reason := rules.kept.get(reader, "")) in contents
    }
    if to.dtype == TensorProto.FLOAT16:
        fragile |= dict.fromkeys(growing_ends(main), "a sum or a count of any size")
    names = [*(value.name or "" for value in main.inputs), *(info.name for info in main.output_infos)]
    ends = zip(names, (*main.inputs, *main.outputs), strict=True)
    return {name: fragile[value] for name, value in ends if value.dtype == FLOAT and value in fragile}


def worthwhile(candidates: Sequence[Node]) -> frozenset[Node]:
    """The candidates without those that would only add casts."""
    low = set(candidates)
    islands = _islands(candidates)
    if any(map(_is_heavy, candidates)):
        low.difference_update(node for island in islands if not any(map(_is_heavy, island)) for node in island)
    low_readers = Counter(node.inputs[slot] for node in low for slot in data_slots(node))
    shape_readers = {v: sum(n.op in READS_ANY_TYPE and n not in low for n, _ in v.uses) for n in low for v in n.outputs}

    def casts(values: Collection[Value]) -> int:
        return sum(
            len(v.uses) - shape_readers[v] > low_readers[v] if v.producer in low else low_readers[v] > 0 for v in values
        )

    for node in (*candidates, *reversed(candidates)):
        if node in low and node.op != "Cast" and not _is_heavy(node):
            values = {value for value in _floats(node) if not value.const}
            operands, before = Counter(node.inputs[slot] for slot in data_slots(node)), casts(values)
            low.remove(node)
            low_readers.subtract(operands)
            if casts(values) >= before:
                low.add(node)
                low_readers.update(operands)
    return frozenset(low)


def _is_heavy(node: Node) -> bool:
    if any(part.op in CONTRACTIONS for part in (node, *parts_of(node))):
        return True
    return any(v.const and v.dtype == FLOAT and v.const.size > _HEAVY_CONSTANT for v in node.inputs)


def _islands(nodes: Collection[Node]) -> list[list[Node]]:
    """The groups that fp32 values connect."""
    unseen, islands = set(nodes), []

    def neighbours(node: Node) -> list[Node | None]:
        producers = (value.producer for value in node.inputs if value.dtype == FLOAT)
        readers = (reader for value in node.outputs if value.dtype == FLOAT for reader, _ in value.uses)
        return [other for other in (*producers, *readers) if other in unseen]

    for start in nodes:
        if start in unseen:
            islands.append(list(walks.reachable([start], neighbours)))
            unseen.difference_update(islands[-1])
    return islands
