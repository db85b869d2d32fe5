"""What a node has to do, whichever runtime does it."""

from __future__ import annotations

import enum
import math
from typing import NamedTuple

from onnxopt.analysis.bodies import parts_of
from onnxopt.analysis.example_sizes import ExampleSizes
from onnxopt.graph import Node, NotConstant, UnknownRank, Value
from onnxopt.ops import Family, einsum_equation, operator
from onnxopt.ops.normalization import NORMALIZATIONS


class Kind(enum.Enum):
    SHAPE = "arithmetic on shapes, or on constants alone"
    RESHAPE = "regroups axes"
    TRANSPOSE = "reorders axes"
    POINTWISE = "elementwise"
    REDUCTION = "reductions, Softmax and normalizations"
    MOVE = "picks, joins or repeats elements"
    PRODUCT = "a matrix product"
    CONV = "a convolution"
    OTHER = "anything else"


_KINDS = {
    **dict.fromkeys(("MatMul", "Gemm", "Einsum", "MatMulInteger"), Kind.PRODUCT),
    **dict.fromkeys(("Conv", "ConvTranspose", "ConvInteger"), Kind.CONV),
    **dict.fromkeys(("Concat", "Split", "Slice", "Pad", "Tile", "Expand", "DepthToSpace", "Resize"), Kind.MOVE),
    **dict.fromkeys(("Gather", "GatherElements", "GatherND"), Kind.MOVE),
    **dict.fromkeys(("Softmax", "LogSoftmax", "GlobalAveragePool", "GlobalMaxPool", *NORMALIZATIONS), Kind.REDUCTION),
    **dict.fromkeys(("BatchNormalization", "QuantizeLinear", "DequantizeLinear"), Kind.POINTWISE),
    **dict.fromkeys(("Shape", "Size", "Constant"), Kind.SHAPE),
    "Transpose": Kind.TRANSPOSE,
    "Identity": Kind.RESHAPE,
}
_FAMILIES = {
    Family.SHUFFLE: Kind.RESHAPE,
    Family.UNARY: Kind.POINTWISE,
    Family.BROADCAST: Kind.POINTWISE,
    Family.REDUCE: Kind.REDUCTION,
    Family.OTHER: Kind.OTHER,
}


class Work(NamedTuple):
    kind: Kind
    flops: int
    read: int
    """Bytes of activations."""
    weights: int
    written: int
    moved: int
    """Bytes that it copies only to reorder them."""
    shuffles: int


def kind(node: Node) -> Kind:
    if node.output.type.data is not None:
        return Kind.SHAPE
    return _KINDS.get(node.op) or _FAMILIES[operator(node).family]


def work(node: Node, sizes: ExampleSizes) -> Work:
    node_kind = kind(node)
    written = sum(map(sizes.bytes, node.outputs))
    read = weights = 0
    for value in set(node.inputs):
        if value.const:
            weights += sizes.bytes(value)
        else:
            read += sizes.bytes(value)
    if node_kind is Kind.MOVE:
        read, weights = min(read, written), min(weights, written)
    flops = 0
    moved = written if node_kind is Kind.TRANSPOSE else 0
    try:
        flops = 2 * _multiplications(node, sizes)
        if node.op == "Einsum":
            moved = _hidden_copies(node, sizes)
    except (NotConstant, UnknownRank, IndexError):
        pass
    return Work(node_kind, flops, read, weights, written, moved, int(operator(node).family is Family.SHUFFLE))


def _multiplications(node: Node, sizes: ExampleSizes) -> int:
    def count(value: Value, axes: slice) -> int:
        return math.prod(map(sizes.dim, value.shape[axes]))

    match node.op:
        case "MatMul" | "MatMulInteger":
            return sizes.elements(node.output) * sizes.dim(node.inputs[0].shape[-1])
        case "Gemm":
            return sizes.elements(node.inputs[0]) * sizes.dim(node.output.shape[1])
        case "Conv" | "ConvInteger":
            return sizes.elements(node.output) * count(node.inputs[1], slice(1, None))
        case "ConvTranspose":
            return sizes.elements(node.inputs[0]) * count(node.inputs[1], slice(1, None))
        case "LSTM" | "GRU" | "RNN":
            return count(node.inputs[0], slice(2)) * sum(map(sizes.elements, node.inputs[1:3]))
        case "Einsum":
            extents: dict[str, int] = {}
            for term, value in zip(einsum_equation(node).inputs, node.inputs, strict=True):
                extents |= {a: max(sizes.dim(d), extents.get(a, 1)) for a, d in zip(term, value.shape, strict=True)}
            return math.prod(extents.values())
    return sum(_multiplications(part, sizes) for part in parts_of(node))


def _hidden_copies(node: Node, sizes: ExampleSizes) -> int:
    """The bytes that an Einsum has to transpose to get to a matrix product, and back from it."""
    terms, result = einsum_equation(node)
    if len(terms) != 2:
        return sum(map(sizes.bytes, node.inputs))
    batch = [a for a in result if all(a in term for term in terms)]
    free = [[a for a in result if a in term and a not in batch] for term in terms]
    inner = [a for a in terms[bool(node.inputs[0].const)] if a not in result]

    def copied(value: Value, term: str, *order: list[str]) -> int:
        present = [a for a, dim in zip(term, value.shape, strict=True) if dim != 1]
        in_order = present == [a for group in order for a in group if a in present]
        return 0 if value.const or in_order else sizes.bytes(value)

    return min(
        copied(node.inputs[left], terms[left], batch, free[left], inner)
        + copied(node.inputs[1 - left], terms[1 - left], batch, inner, free[1 - left])
        + copied(node.output, result, batch, free[left], free[1 - left])
        for left in (0, 1)
    )
