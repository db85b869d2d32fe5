"""Axes of Softmax and the normalizations."""

from __future__ import annotations

from collections.abc import Sequence

from onnxopt.graph import Builder, Node, Value
from onnxopt.layout.labels import Arrangement, Blocked, Role, Signature, position, positions
from onnxopt.ops.axes.description import Change, Description, Rearranged, data_operands, everywhere
from onnxopt.ops.normalization import Normalization
from onnxopt.ops.parameters import axis_of, normalized


def softmax(node: Node) -> Description:
    """Before opset 13 it works on all the axes from `axis` on, flattened."""
    rank, flattens = node.output.rank, node.graph.opset < 13
    along = axis_of(node, 1 if flattens else -1)
    labels = range(along, rank if flattens else along + 1)
    role = Role.INDEXED if node.op == "Hardmax" else Role.REDUCED
    signature = Signature(data_operands(node), dict.fromkeys(labels, role))

    def rearrange(arranged: Arrangement) -> Rearranged:
        axes = arranged.completed(arranged.axes, range(rank))
        at = positions(axes, labels)
        if at != (tuple(range(at[0], len(axes))) if flattens else at[:1]) or (role is Role.INDEXED and len(at) > 1):
            raise Blocked(f"{node.op} cannot work on those axes")
        change = Change.STRIDED_NORM if labels[-1] == rank - 1 and at[-1] != len(axes) - 1 else Change.NONE
        return Rearranged([axes, axes], lambda b, new: b.like(node, *new, axis=at[0]).outputs, change)

    return Description(signature, rearrange)


def layer_norm(node: Node) -> Description:
    norm, rank = Normalization.of(node), node.output.rank
    if norm is None:
        raise Blocked("the statistics are used as well")
    if all(node.output.shape[axis] == 1 for axis in norm.axes):
        raise Blocked("a normalization of single elements would not be recognized again")
    for value in filter(None, node.inputs[1:]):
        if any(own not in (1, dim) for own, dim in zip(value.shape[::-1], node.output.shape[::-1], strict=False)):
            raise Blocked("the scale is not known to fit the normalized axes")
    operands = data_operands(node, len(node.inputs))[: len(node.inputs) + 1]
    signature = Signature((*operands, *[None] * (len(node.outputs) - 1)), dict.fromkeys(norm.axes, Role.REDUCED))

    def rearrange(arranged: Arrangement) -> Rearranged:
        axes = arranged.completed(arranged.axes, range(rank))
        moved = norm._replace(axes=positions(axes, norm.axes))
        affine = [operands[slot] and arranged.trimmed(slot, axes) for slot in range(1, len(node.inputs))]

        def emit(b: Builder, new: list[Value]) -> Sequence[Value]:
            return [moved.build(b, *new)]

        is_worse = norm.is_trailing(rank) and not moved.is_trailing(len(axes))
        unused = [None] * (len(node.outputs) - 1)
        return Rearranged([axes, *affine, axes, *unused], emit, Change.STRIDED_NORM if is_worse else Change.NONE)

    return Description(signature, rearrange)


def per_channel(node: Node) -> Description:
    """Batch, instance and group normalization, whose first two axes are pinned."""
    rank = node.output.rank
    if len(node.outputs) > 1 or rank < 2 or not node.attrs.get("spatial", 1):
        raise Blocked(f"{node.op} is not in its plain form")
    averaged = () if node.op == "BatchNormalization" else range(2, rank)
    roles = {0: Role.INDEXED, 1: Role.INDEXED} | dict.fromkeys(averaged, Role.REDUCED)
    signature = Signature(data_operands(node), roles)

    def rearrange(arranged: Arrangement) -> Rearranged:
        axes = arranged.completed(arranged.axes, range(rank))
        if (position(axes, 0), position(axes, 1)) != (0, 1) or len(axes) < min(rank, 3):
            raise Blocked(f"{node.op} needs the batch first and the channels second")
        return Rearranged(everywhere(signature, axes), lambda b, new: b.like(node, *new).outputs)

    return Description(signature, rearrange)


def mean_variance(node: Node) -> Description:
    rank = node.output.rank
    labels = normalized(node.attrs.get("axes", (0, 2, 3)), rank)

    def rearrange(arranged: Arrangement) -> Rearranged:
        axes = arranged.completed(arranged.axes, range(rank))
        return Rearranged([axes, axes], lambda b, new: b.like(node, *new, axes=positions(axes, labels)).outputs)

    return Description(Signature(data_operands(node), dict.fromkeys(labels, Role.REDUCED)), rearrange)
