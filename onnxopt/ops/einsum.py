"""Einsum equations with one label for every axis, and the length of the sum in any contraction."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from onnxopt.graph import Node, NotConstant, Type, UnknownRank
from onnxopt.ops.parameters import require
from onnxopt.symbolic import Dim, broadcast, product

_GREEK = 0x3B1


class Equation(NamedTuple):
    """One character for each axis. The axes of an ellipsis get Greek letters, aligned at the right."""

    inputs: tuple[str, ...]
    output: str


def einsum_equation(node: Node) -> Equation:
    left, arrow, output = node.attrs["equation"].replace(" ", "").partition("->")
    terms = left.split(",")
    require(len(terms) == len(node.inputs), "the equation does not match the number of inputs")
    widths = [value.rank - len(term.replace("...", "")) for term, value in zip(terms, node.inputs, strict=True)]
    for term, width in zip(terms, widths, strict=True):
        require(width >= 0 if "..." in term else width == 0, "the equation does not match an input's rank")
    batch = "".join(chr(_GREEK + i) for i in range(max(widths)))
    if not arrow:
        output = "..." + "".join(sorted(label for label, count in Counter(left).items() if count == 1 and label != ","))
    inputs = tuple(term.replace("...", batch[len(batch) - width :]) for term, width in zip(terms, widths, strict=True))
    return Equation(inputs, output.replace("...", batch))


def einsum_type(node: Node) -> Type:
    equation = einsum_equation(node)
    sizes: dict[str, Dim] = {}
    for term, value in zip(equation.inputs, node.inputs, strict=True):
        for label, dim in zip(term, value.shape, strict=True):
            sizes[label] = broadcast(sizes.get(label, 1), dim)
    return Type(node.inputs[0].dtype, tuple(sizes[label] for label in equation.output))


def summed_terms(node: Node) -> Dim | None:
    """How many products a contraction sums for each element of its result. None for other nodes."""
    try:
        match node.op:
            case "MatMul":
                left, right = node.inputs
                return _best_known(left.shape[-1], *(right.type.shape or ())[-2:][:1])
            case "Gemm":
                left, right = node.inputs[:2]
                rows = (right.type.shape or ())[1 if node.attrs.get("transB") else 0 :][:1]
                return _best_known(left.shape[0 if node.attrs.get("transA") else 1], *rows)
            case "Conv" if node.attrs.get("group", 1) == 1:
                return product(node.inputs[1].shape[1:])
            case "Einsum":
                equation = einsum_equation(node)
                labels = "".join(equation.inputs)
                sizes = dict(zip(labels, (dim for value in node.inputs for dim in value.shape), strict=True))
                return product(size for label, size in sizes.items() if label not in equation.output)
    except (NotConstant, UnknownRank):
        pass
    return None


def _best_known(*equal: Dim) -> Dim:
    return next((dim for dim in equal if isinstance(dim, int)), equal[0])
