"""The terms in which an operator describes its axes."""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from onnxopt.graph import Builder, Node, Value
from onnxopt.layout.labels import Arrangement, Axes, Operand, Signature

Emit: TypeAlias = Callable[[Builder, list[Value]], Sequence[Value]]
"""Builds the operator on its shuffled inputs. The results need only be right up to a reshape."""


class Change(enum.IntEnum):
    """How much a rearranged operator differs from the kernel that ran before."""

    NONE = 0
    CONTRACTION = 1
    """Swapped operands, or a MatMul for a Conv."""
    STRIDED_NORM = 2
    """A normalization that is no longer over the last axes."""


class Rearranged(NamedTuple):
    axes: Sequence[Axes | None]
    """For each input and then each result; None for a parameter."""
    emit: Emit
    change: Change = Change.NONE


class Description(NamedTuple):
    signature: Signature
    rearrange: Callable[[Arrangement], Rearranged]
    """Raises Blocked if the operator cannot be written for an arrangement."""


Describe: TypeAlias = Callable[[Node], Description]


def aligned(value: Value, rank: int) -> Operand | None:
    """An operand whose axes are the last of the labels 0 ... rank - 1, as in broadcasting."""
    return Operand(value.shape, tuple(range(rank - value.rank, rank))) if value and value.name != "" else None


def data_operands(node: Node, inputs: int = 1) -> tuple[Operand | None, ...]:
    """The operands of a node whose first inputs and whose results share their labels, and the rest are parameters."""
    rank = node.output.rank
    data = [aligned(value, rank) for value in node.inputs[:inputs]]
    return (*data, *[None] * (len(node.inputs) - len(data)), *(aligned(value, rank) for value in node.outputs))


def is_block_quantized(weights: Value) -> bool:
    """Whether a value is stored with a scale for each block. Runtimes multiply such weights only as they are."""
    transpose = weights.made_by("Transpose")
    dequantize = (transpose.inputs[0] if transpose else weights).made_by("DequantizeLinear")
    return bool(dequantize and dequantize.attrs.get("block_size") and dequantize.inputs[0].const)


def everywhere(signature: Signature, axes: Axes) -> list[Axes | None]:
    return [axes if operand else None for operand in signature.operands]
