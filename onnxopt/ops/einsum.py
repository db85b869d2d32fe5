"""Einsum equations with one label for every axis."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from onnxopt.graph import Node, Type
from onnxopt.ops.parameters import require
from onnxopt.symbolic import Dim, broadcast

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
