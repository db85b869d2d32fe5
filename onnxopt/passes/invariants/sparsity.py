"""Weights that were pruned to 2:4 stay so, since a GPU's sparse kernels take no others.

A weight is pruned if at most two of every four neighbours along its contracted axis are nonzero:

    [a 0 b 0 | 0 c d 0]    scaled, transposed, or joined with other pruned filters, it is still pruned
    [a b 0 c | d 0 0 0]    the same numbers, after a rewrite reordered the input's channels: it is not

A transaction loses sparsity if it leaves fewer nonzeros in pruned weights than it found, and makes a product that reads
an unpruned weight in their stead. Dropping a dead product loses none, and neither does padding with zeros.

Only *suspects* are read whole, so a dense model pays next to nothing. A stored tensor is a suspect if its first four
elements along some axis hold two zeros. A derived one, which cannot be sampled without computing it, is a suspect if
the transaction that made it consumed one.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator

import numpy as np

from onnxopt.graph import Array, Node, NotConstant, Tensor, UnknownRank, Value
from onnxopt.graph.types import bits
from onnxopt.ops import einsum_equation
from onnxopt.ops.crossing import LONGEST_CHAIN, as_shuffle
from onnxopt.passes.invariants.change import Change
from onnxopt.passes.rules import Refusal

_GROUP, _KEPT = 4, 2
_KEEP_ZEROS = ("Cast", "DequantizeLinear", "Identity")


class SparsitySurvives:
    def __init__(self) -> None:
        self._suspects: dict[Value, bool] = {}
        self._counts: dict[tuple[Value, int], int] = {}

    def objection(self, change: Change) -> Refusal | None:
        consumed = [_stored(value) for node in change.removed for value in node.inputs]
        is_involved = any(self._is_suspect(constant) for constant in consumed if constant)
        for value in (*change.substitutes, *(value for node in change.added for value in node.inputs)):
            if value.const and value.const.header is None:
                self._suspects.setdefault(value, is_involved)
        if not is_involved or not (before := sum(self._pruned_counts(change.removed))):
            return None
        after = list(self._pruned_counts(change.added))
        if sum(after) < before and 0 in after:
            return Refusal("weights that are pruned to 2:4 would become dense")
        return None

    def _is_suspect(self, constant: Value) -> bool:
        if constant not in self._suspects:
            self._suspects[constant] = bool(constant.const and _starts_pruned(constant.const))
        return self._suspects[constant]

    def _pruned_counts(self, nodes: Iterable[Node]) -> Iterator[int]:
        """For each suspect weight of these nodes, the number of its nonzeros if it is pruned, and otherwise 0."""
        for node in nodes:
            for slot, axis in _contracted_axes(node).items():
                weight = node.input(slot)
                if (constant := _stored(weight)) and self._is_suspect(constant):
                    if (weight, axis) not in self._counts:
                        self._counts[weight, axis] = _pruned_count(_nonzeros(weight), axis)
                    yield self._counts[weight, axis]


def _contracted_axes(node: Node) -> dict[int, int]:
    """For each input of a product that could be a weight, the axis that the product sums over."""
    match node.op:
        case "MatMul" | "MatMulInteger":
            return {0: -1, 1: -2}
        case "Gemm":
            return {0: 0 if node.attrs.get("transA") else 1, 1: 1 if node.attrs.get("transB") else 0}
        case "Conv" | "ConvInteger":
            return {1: 1}
        case "ConvTranspose":
            return {1: 0}
        case "GRU" | "LSTM" | "RNN":
            return {1: -1, 2: -1}
        case "Einsum":
            return _innermost_summed_axes(node)
    return {}


def _innermost_summed_axes(einsum: Node) -> dict[int, int]:
    try:
        equation = einsum_equation(einsum)
    except (NotConstant, UnknownRank):
        return {}
    axes = {}
    for slot, term in enumerate(equation.inputs):
        if summed := [axis for axis, label in enumerate(term) if label not in equation.output]:
            axes[slot] = summed[-1]
    return axes


def _stored(value: Value) -> Value | None:
    """The constant behind a value, through the shuffles, casts and dequantizers that were not folded into it."""
    for _ in range(LONGEST_CHAIN):
        if value.const:
            return value
        node = value.producer
        if not node or not (node.op in _KEEP_ZEROS or (_is_static(value) and as_shuffle(node))):
            break
        value = node.inputs[0]
    return None


def _is_static(value: Value) -> bool:
    return value.type.shape is not None and all(isinstance(dim, int) for dim in value.shape)


def _nonzeros(weight: Value) -> Array:
    """Which elements of a value that is `_stored` are not zero."""
    path: list[Node] = []
    while not weight.const:
        assert weight.producer is not None
        path.append(weight.producer)
        weight = weight.producer.inputs[0]
    pattern: Array = weight.const.array() != 0
    for node in reversed(path):
        if shuffle := as_shuffle(node):
            pattern = shuffle.apply(pattern)
    return pattern


def _pruned_count(nonzeros: Array, axis: int) -> int:
    """How many nonzeros a pruned weight has, and 0 for any other."""
    if nonzeros.ndim < 2 or not nonzeros.size or nonzeros.shape[axis] % _GROUP:
        return 0
    length = nonzeros.shape[axis]
    per_group = np.moveaxis(nonzeros, axis, -1).reshape(-1, _GROUP).sum(axis=1, dtype=np.uint8)
    count = int(per_group.sum())
    only_selects = count <= max(length, nonzeros.size // length)  # as a one-hot, diagonal or identity matrix does
    return 0 if only_selects or per_group.max() > _KEPT else count


def _starts_pruned(tensor: Tensor) -> bool:
    """Whether the first group along some axis is pruned, as it must be if all groups are."""
    if len(tensor.shape) < 2 or not tensor.size:
        return False
    strides = [math.prod(tensor.shape[axis + 1 :]) for axis, dim in enumerate(tensor.shape) if dim >= _GROUP]
    indices = [step * stride for stride in strides for step in range(_GROUP)]
    per_group = np.reshape(_are_nonzero(tensor, indices), (-1, _GROUP)).sum(axis=1)
    return bool((per_group <= _KEPT).any())


def _are_nonzero(tensor: Tensor, indices: list[int]) -> list[bool]:
    """Test some elements, given in row-major order. The others stay in the file."""
    if not tensor.extent:
        return [bool(element != 0) for element in tensor.array().flat[indices]]
    extent, width = tensor.extent, bits(tensor.dtype)
    starts = [index * width for index in indices]  # in bits
    if not width % 8:
        pieces = extent.file.read_each([extent.offset + start // 8 for start in starts], width // 8)
        return [bool(element != 0) for element in np.frombuffer(b"".join(pieces), tensor.numpy_dtype)]

    def is_nonzero(start: int) -> bool:
        byte, bit = divmod(start, 8)
        raw = extent.file.read(extent.offset + byte, math.ceil((bit + width) / 8))
        return bool((int.from_bytes(raw, "little") >> bit) % (1 << width))

    return [is_nonzero(start) for start in starts]
