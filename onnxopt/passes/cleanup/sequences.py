"""Sequences that are only indexed by constants become plain tensors."""

from __future__ import annotations

from collections.abc import Sequence

from onnxopt.graph import Node, NotConstant, Value
from onnxopt.ops import axis_of, integers
from onnxopt.ops.parameters import numbers
from onnxopt.passes.rules import Refusal, Rewrite, Rewriter, rule

_MAX_PARTS = 1 << 13


def _position(reader: Node, length: int) -> int:
    (index,) = integers(reader.inputs[1])
    if not -length <= index < length:
        raise NotConstant("the position is out of range")
    return index


def _sizes(node: Node, axis: int) -> Sequence[int]:
    split = node.input(1)
    if split and split.rank:
        return integers(split)
    (size,), (chunk,) = numbers([node.inputs[0].shape[axis]]), integers(split) if split else (1,)
    if chunk < 1 or size > chunk * _MAX_PARTS:
        raise NotConstant("there are too many parts")
    return [min(chunk, size - start) for start in range(0, size, chunk)]


@rule("SplitToSequence")
def split_instead(node: Node, rw: Rewriter) -> Rewrite:
    """split_to_sequence(x)[i] -> split(x)[i], where the sizes and every position read are constant."""
    readers, axis = node.output.consumers, axis_of(node)
    if not readers or any(reader.op != "SequenceAt" for reader in readers):
        return Refusal("the sequence is read as a whole")
    sizes = _sizes(node, axis)
    positions = {reader.output: _position(reader, len(sizes)) for reader in readers}
    parts = rw.node("Split", node.inputs[:1], len(sizes), {"axis": axis, "split": list(sizes)}).outputs
    drops_axis = not node.input(1) and not node.attrs.get("keepdims", 1)
    results: dict[Value, Value] = {}
    for value, index in positions.items():
        results[value] = rw.op("Squeeze", parts[index], axes=[axis]) if drops_axis else parts[index]
    return results


@rule("SequenceAt")
def index_construct(node: Node, rw: Rewriter) -> Rewrite:
    """[a, b, ...][i] -> the element, where i is constant."""
    if construct := node.inputs[0].made_by("SequenceConstruct"):
        return construct.inputs[_position(node, len(construct.inputs))]
    return Refusal("the sequence is not built in one step")
