"""Axes of the operators that treat most positions alike: elementwise operators, reductions and quantizers."""

from __future__ import annotations

from collections.abc import Sequence

from onnxopt.graph import Builder, Node, Value
from onnxopt.layout.labels import Arrangement, Axes, Blocked, Operand, Role, Signature, position, positions
from onnxopt.ops.axes.description import Description, Rearranged, aligned, data_operands, everywhere, is_block_quantized
from onnxopt.ops.parameters import axis_of, reduced_axes
from onnxopt.symbolic import Dim, product

_GLOBAL_POOLS = {"GlobalAveragePool": "ReduceMean", "GlobalMaxPool": "ReduceMax"}


def _elementwise(node: Node, inputs: int) -> Description:
    signature, rank = Signature(data_operands(node, inputs)), node.output.rank

    def rearrange(arranged: Arrangement) -> Rearranged:
        axes = arranged.completed(arranged.axes, range(rank))
        shares = [arranged.broadcast(slot, axes, rank) if slot < inputs else None for slot in range(len(node.inputs))]
        return Rearranged([*shares, axes], lambda b, new: b.like(node, *new).outputs)

    return Description(signature, rearrange)


def unary(node: Node) -> Description:
    return _elementwise(node, 1)


def broadcast(node: Node) -> Description:
    return _elementwise(node, len(node.inputs))


def expand(node: Node) -> Description:
    rank = node.output.rank

    def rearrange(arranged: Arrangement) -> Rearranged:
        signature = arranged.signature  # in which neighbouring labels may have been merged
        expanded = [label for label in range(rank) if signature.size(0, label) != signature.size(2, label)]
        axes = arranged.completed(arranged.axes, range(rank))

        def size(label: int, k: int) -> Dim:
            split = arranged.splits.get(label, ())
            return 1 if label not in expanded else split[k] if len(split) > 1 else signature.size(2, label)

        target = [product(size(*piece) for piece in axis) for axis in axes]
        is_static = all(isinstance(dim, int) for dim in target)
        if not is_static and (node.inputs[1].shape != (rank,) or sorted(axes) != [((i, 0),) for i in range(rank)]):
            raise Blocked("Expand gets its shape at run time")

        def emit(b: Builder, new: list[Value]) -> Sequence[Value]:
            numbers = [dim for dim in target if isinstance(dim, int)]
            shape = b.ints(numbers) if is_static else b.op("Gather", new[1], b.ints(axis[0][0] for axis in axes))
            return [b.op("Expand", new[0], shape)]

        return Rearranged([arranged.broadcast(0, axes, rank), None, axes], emit)

    return Description(Signature(data_operands(node)), rearrange)


def reduction(node: Node) -> Description:
    x, is_pool, is_arg = node.inputs[0], node.op in _GLOBAL_POOLS, node.op.startswith("Arg")
    reduced = tuple(range(2, x.rank)) if is_pool else reduced_axes(node)
    if not reduced:
        return unary(node)
    kept = node.output.rank == x.rank
    result = Operand(node.output.shape, tuple(label for label in range(x.rank) if kept or label not in reduced))
    operands = (aligned(x, x.rank), *[None] * (len(node.inputs) - 1), result)
    signature = Signature(operands, dict.fromkeys(reduced, Role.INDEXED if is_arg else Role.REDUCED))

    def rearrange(arranged: Arrangement) -> Rearranged:
        axes = arranged.completed(arranged.axes, range(x.rank))
        along = positions(axes, reduced)
        keep = len(arranged.axes) == len(axes) if arranged.seed else kept
        out = axes if keep else tuple(axis for at, axis in enumerate(axes) if at not in along)

        def emit(b: Builder, new: list[Value]) -> Sequence[Value]:
            if is_arg:
                return b.like(node, *new, axis=along[0], keepdims=int(keep)).outputs
            if is_pool and keep and along == tuple(range(2, len(axes))):
                return b.like(node, *new).outputs
            return [b.op(_GLOBAL_POOLS.get(node.op, node.op), new[0], axes=along, keepdims=int(keep))]

        return Rearranged([axes, *[None] * (len(node.inputs) - 1), out], emit)

    return Description(signature, rearrange)


def quantizer(node: Node) -> Description:
    """Per tensor it is unary. Per axis or block, that axis stays whole and the scales follow it."""
    x, scale, is_blocked = node.inputs[0], node.inputs[1], node.attrs.get("block_size", 0) > 0
    if not is_blocked and all(dim == 1 for dim in scale.shape):
        return unary(node)
    along = axis_of(node, 1)
    operands = data_operands(node, len(node.inputs) if is_blocked else 1)
    signature = Signature(operands, {along: Role.INDEXED})

    def rearrange(arranged: Arrangement) -> Rearranged:
        if is_block_quantized(node.output):
            raise Blocked("the weights are quantized in blocks")
        axes: Axes = arranged.completed(arranged.axes, range(x.rank))
        at = position(axes, along)
        return Rearranged(everywhere(signature, axes), lambda b, new: b.like(node, *new, axis=at).outputs)

    return Description(signature, rearrange)
