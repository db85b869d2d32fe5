"""Readers of a typed node's parameters, in one form for every opset.

Each raises NotConstant or UnknownRank for what only a run can tell, which the rewrite engine takes as a refusal.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from onnxopt.graph import Node, NotConstant, Value
from onnxopt.symbolic import Dim, floor_divide, maximum

MAX_ELEMENTS = 64
"""The largest tensor whose elements are followed symbolically."""


class Invalid(NotConstant):
    """The types of a node's inputs prove that it fails in every run."""


def require(holds: object, fault: str) -> None:
    if not holds:
        raise Invalid(fault)


def elements(value: Value) -> tuple[Dim | None, ...]:
    """The elements of an integer tensor of known size, with None for each that is unknown."""
    if value.type.data is not None:
        return value.type.data
    if value.const:
        return tuple(value.const.array().reshape(-1).tolist())
    match value.shape:
        case ():
            return (None,)
        case (int(length),) if length <= MAX_ELEMENTS:
            return (None,) * length
    raise NotConstant("a parameter's length is only known at run time")


def numbers(items: Iterable[Dim | None]) -> tuple[int, ...]:
    """The same items, each of which must be a plain number."""
    result = []
    for item in items:
        if not isinstance(item, int):
            raise NotConstant("a parameter is only known at run time")
        result.append(item)
    return tuple(result)


def integers(value: Value) -> tuple[int, ...]:
    """The elements of an integer tensor that is the same in every run."""
    return numbers(elements(value))


def listed(node: Node, name: str, slot: int) -> tuple[Dim | None, ...] | None:
    """A list that is an attribute at some opsets and an input at others; None if it is left out."""
    if name in node.attrs:
        return tuple(node.attrs[name])
    return elements(value) if (value := node.input(slot)) else None


def normalized(axes: Sequence[Dim | None], rank: int) -> tuple[int, ...]:
    """Axes counted from the front, in the order given."""
    known = numbers(axes)
    require(all(-rank <= axis < rank for axis in known), "an axis is out of range")
    return tuple(axis % rank for axis in known)


def axis_of(node: Node, default: int = 0) -> int:
    """The `axis` attribute, counted from the front of input 0."""
    return normalized([node.attrs.get("axis", default)], node.inputs[0].rank)[0]


def permutation(node: Node) -> tuple[int, ...]:
    """For each axis of a Transpose's result, the input axis that it comes from."""
    perm = node.attrs.get("perm")
    if perm is None:
        return tuple(reversed(range(node.inputs[0].rank)))
    if sorted(perm) != list(range(len(perm))):
        raise NotConstant("perm is not a permutation")
    return tuple(perm)


def reduced_axes(node: Node) -> tuple[int, ...]:
    """The axes that a reduction, ArgMax or ArgMin reduces, ascending."""
    if node.op.startswith("Arg"):
        return (axis_of(node),)
    rank = node.inputs[0].rank
    if axes := listed(node, "axes", 1):
        return tuple(sorted(set(normalized(axes, rank))))
    return () if node.attrs.get("noop_with_empty_axes") else tuple(range(rank))


def split_sizes(node: Node) -> tuple[Dim | None, ...]:
    """The length of each of a Split's parts along its axis."""
    if sizes := listed(node, "split", 1):
        return sizes
    size, count = node.inputs[0].shape[axis_of(node)], len(node.outputs)
    if "num_outputs" not in node.attrs:
        return (floor_divide(size, count),) * count
    chunk = floor_divide(size + count - 1, count)
    last = size - chunk * (count - 1)
    return (*[chunk] * (count - 1), maximum(last, 0) if isinstance(last, int) else last)


def pad_amounts(node: Node) -> tuple[tuple[Dim | None, Dim | None], ...]:
    """What a Pad adds before and after each axis of its input. A negative amount crops."""
    rank, pads, given = node.inputs[0].rank, listed(node, "pads", 1) or (), listed(node, "axes", 3)
    axes = range(rank) if given is None else normalized(given, rank)
    require(len(pads) == 2 * len(axes), "pads has the wrong length")
    amounts = {axis: (pads[i], pads[i + len(axes)]) for i, axis in enumerate(axes)}
    return tuple(amounts.get(axis, (0, 0)) for axis in range(rank))
