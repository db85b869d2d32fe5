"""Moving a shuffle across one node, up or down, from the operator table's description of its axes."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from onnxopt.graph import Node, NotConstant, UnknownRank, Value
from onnxopt.layout import Shuffle
from onnxopt.layout.labels import Blocked, Signature, arrange, coalesce, shuffles_of
from onnxopt.layout.shuffle import factorize
from onnxopt.ops.axes.description import Change, Description, Emit
from onnxopt.ops.parameters import permutation
from onnxopt.ops.table import Family, operator
from onnxopt.symbolic import Shape, product

SHUFFLE_OPS = ("Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze")
LONGEST_CHAIN = 16  # chains that do not merge are followed this far, which keeps the work linear
_MOST_EXPANDED = 1 << 13  # elements


class Crossing(NamedTuple):
    """node(x, ...) = y exactly when emit(shuffles[0](x), ...) = shuffles[-1](y)."""

    shuffles: tuple[Shuffle | None, ...]
    """For each input and then each result; None for a parameter, which stays as it is.

    A constant is broadcast to its shuffle's source first.
    """
    emit: Emit
    change: Change


def as_shuffle(node: Node | None) -> Shuffle | None:
    """What a Reshape, Transpose or one of their kin does, if its shapes are known."""
    if node is None or node.op not in SHUFFLE_OPS:
        return None
    source, target = node.inputs[0].type.shape, node.output.type.shape
    if source is None or target is None or 0 in source:
        return None
    if node.op != "Transpose":
        return Shuffle.reshape(source, target)
    try:
        shuffle = Shuffle.transpose(source, permutation(node))
    except (NotConstant, IndexError):
        return None
    return shuffle if shuffle.target == target else shuffle._replace(target=target)


def chain(value: Value, *, private: bool = False) -> tuple[Value, Shuffle]:
    """The value at the top of the shuffles that lead to this one, and what they do together.

    A `private` chain has only shuffles whose results nothing else reads.
    """
    total = Shuffle.identity(value.shape)
    for _ in range(LONGEST_CHAIN):
        if not value.producer or (private and len(value.uses) != 1) or not (shuffle := as_shuffle(value.producer)):
            break
        value, total = value.producer.inputs[0], shuffle.then(total)
    return value, total


def past_shuffles(value: Value) -> Value:
    """The value at the end of the shuffles that alone read this one."""
    for _ in range(LONGEST_CHAIN):
        if not (reader := value.sole_consumer) or not as_shuffle(reader):
            break
        value = reader.output
    return value


def cross(node: Node, seed: int, shuffle: Shuffle) -> Crossing:
    """Carry a shuffle of one input or result, counted in that order, to all others. Raises Blocked if it cannot be.

    The seed's own shuffle may come back with another target, where the operator needs a reshape beside it.
    """
    row, values = operator(node), [*node.inputs, *node.outputs]
    if row.axes is None:
        raise Blocked(f"{node.op} depends on the layout")
    try:
        if row.family in (Family.UNARY, Family.BROADCAST) and (uniform := _uniform(node, values, seed, shuffle)):
            return uniform
        description = row.axes(node)
        try:
            return _labelled(node, description, [value.type.shape for value in values], seed, shuffle)
        except Blocked:
            for signature in (
                _with_expanded_constants(node, description.signature) if row.family is Family.BROADCAST else ()
            ):
                with contextlib.suppress(Blocked):
                    shapes = [operand and operand.shape for operand in signature.operands]
                    return _labelled(node, description._replace(signature=signature), shapes, seed, shuffle)
            raise
    except (NotConstant, UnknownRank) as cause:
        raise Blocked(str(cause)) from None


def _with_expanded_constants(node: Node, signature: Signature) -> Iterator[Signature]:
    """An elementwise operator with its constants broadcast over ever more of the last axes, while they are small."""
    result = signature.operands[-1]
    varying = {slot: value.rank for slot, value in enumerate(node.inputs) if value.const and value.const.size > 1}
    for rank in range(1, node.output.rank + 1) if result and varying else ():
        assert result is not None
        if not isinstance(size := product(result.shape[-rank:]), int) or size > _MOST_EXPANDED:
            return
        operands = list(signature.operands)
        for slot, own in varying.items():
            shape = (*node.inputs[slot].shape[:-rank], *result.shape[-rank:])
            if own <= rank or product(shape) == size:
                operands[slot] = result._replace(shape=shape, labels=result.labels[-len(shape) :])
        yield Signature(tuple(operands))


def _labelled(
    node: Node, description: Description, shapes: list[Shape | None], seed: int, shuffle: Shuffle
) -> Crossing:
    signature, rearrange = description
    if any(operand and 0 in operand.shape for operand in signature.operands):
        raise Blocked("a tensor is empty")
    if not factorize(shuffle):
        signature = coalesce(signature)
    if not (operand := signature.operands[seed]):
        raise Blocked("the value is a parameter there")
    arranged = arrange(signature, seed, shuffle._replace(source=operand.shape))
    axes, emit, change = rearrange(arranged)
    shuffles = shuffles_of(arranged, tuple(axes), tuple(shapes))
    if (own := shuffles[seed]) is None or own.steps != shuffle.steps:
        raise Blocked(f"{node.op} cannot take that order")
    return Crossing(shuffles, emit, change)


def _uniform(node: Node, values: list[Value], seed: int, shuffle: Shuffle) -> Crossing | None:
    """Any shuffle at all crosses an elementwise operator whose operands are of one shape or scalars."""
    shape = node.output.shape
    if not shape or values[seed].shape != shape or any(value and value.shape not in (shape, ()) for value in values):
        return None
    all_are_data = operator(node).family is Family.BROADCAST
    is_data = [all_are_data or at in (0, len(node.inputs)) for at in range(len(values))]
    shuffles = tuple(shuffle if data and value.shape else None for data, value in zip(is_data, values, strict=True))
    return Crossing(shuffles, lambda b, new: b.like(node, *new).outputs, Change.NONE) if shuffles[seed] else None
