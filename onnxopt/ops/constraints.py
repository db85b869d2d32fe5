"""What each operator needs of its operands' sizes. It chooses example sizes, and a part of it proves sizes equal."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import TypeAlias

from onnxopt.graph import Node, Value
from onnxopt.ops.einsum import einsum_equation
from onnxopt.ops.empty import needed_sizes
from onnxopt.ops.parameters import axis_of, elements, listed, normalized, numbers, pad_amounts, split_sizes
from onnxopt.ops.table import Family, operator
from onnxopt.ops.windows import conv_geometry
from onnxopt.sizing import Constraint, Relation
from onnxopt.symbolic import Dim, Shape, floor_divide, product
from onnxopt.symbolic.polynomial import from_terms, terms_of

Constraints: TypeAlias = Iterator[Constraint]
_MOST_ARITHMETIC = 4  # steps from a count to an index
_CARRIERS = ("Cast", "Expand", "Flatten", "Identity", "Reshape", "Squeeze", "Tile", "Transpose", "Unsqueeze")


def _equal(left: Iterable[Dim | None], right: Iterable[Dim | None]) -> Constraints:
    pairs = zip(left, right, strict=False)
    return (Constraint(Relation.EQUAL, a, b) for a, b in pairs if a is not None and b is not None)


def _at_most(left: Dim | None, right: Dim) -> Constraints:
    if left is not None:
        yield Constraint(Relation.AT_MOST, left, right)


def _divisible(size: Dim, divisor: int) -> Constraints:
    return _equal([size], [floor_divide(size, divisor) * divisor])


def _broadcast(*shapes: Iterable[Dim | None]) -> Constraints:
    for column in itertools.zip_longest(*(reversed(tuple(shape)) for shape in shapes)):
        sizes = [dim for dim in dict.fromkeys(column) if dim is not None and dim != 1]
        yield from (Constraint(Relation.BROADCASTS, a, b) for a, b in itertools.combinations(sizes, 2))


def _elementwise(node: Node) -> Constraints:
    return _broadcast(*(value.type.shape or () for value in node.inputs)) if "broadcast" not in node.attrs else iter(())


def _expand(node: Node) -> Constraints:
    return _broadcast(node.inputs[0].shape, elements(node.inputs[1]))


def _second_operand(node: Node) -> Shape:
    return node.inputs[3 if node.op.startswith("QLinear") else 1].shape


def _matmul(node: Node) -> Constraints:
    a, b = node.inputs[0].shape, _second_operand(node)
    yield from _equal(a[-1:], b[-2:])
    yield from _broadcast(a[:-2], b[:-2])


def _gemm(node: Node) -> Constraints:
    a, b = node.inputs[0].shape, node.inputs[1].shape
    yield from _equal([a[-2 if node.attrs.get("transA") else -1]], [b[-1 if node.attrs.get("transB") else -2]])
    yield from _broadcast(node.output.shape, node.input(2).type.shape or ())


def _einsum(node: Node) -> Constraints:
    by_label: dict[str, list[Shape]] = {}
    for term, value in zip(einsum_equation(node).inputs, node.inputs, strict=True):
        for label, dim in zip(term, value.shape, strict=True):
            by_label.setdefault(label, []).append((dim,))
    for sizes in by_label.values():
        yield from _broadcast(*sizes)


def _convolution(node: Node) -> Constraints:
    weight = _second_operand(node)
    channels = weight[0] if node.op == "ConvTranspose" else weight[1] * node.attrs.get("group", 1)
    return _equal(node.inputs[0].shape[1:2], [channels])


def _pool(node: Node) -> Constraints:
    """ONNX Runtime lets a window hang over a small image, which is not what its model was trained on."""
    geometry, sides = conv_geometry(node), node.inputs[0].shape[2:]
    for axis, (side, span) in enumerate(zip(sides, geometry.spans, strict=True) if geometry.pads else ()):
        yield from _at_most(span - geometry.strides[axis] + 1, side + sum((geometry.pads or ())[axis :: len(sides)]))


def _per_channel(node: Node) -> Constraints:
    return _equal(node.inputs[0].shape[1:2], node.inputs[1].shape)


def _scaled_norm(node: Node) -> Constraints:
    return _broadcast(node.inputs[0].shape, node.inputs[1].shape)


def _recurrent(node: Node) -> Constraints:
    x = node.inputs[0].shape
    batch_first = bool(node.attrs.get("layout"))
    yield from _equal(x[2:], node.inputs[1].shape[2:])
    yield from _equal([x[not batch_first]], node.input(4).type.shape or ())
    for state in node.inputs[5:7]:
        yield from _equal(state.type.shape or (), _last_state(node, x[not batch_first], batch_first))


def _last_state(node: Node, batch: Dim, batch_first: bool) -> Shape:
    directions, _, hidden = node.inputs[2].shape
    return (batch, directions, hidden) if batch_first else (directions, batch, hidden)


def _concat(node: Node) -> Constraints:
    axis = axis_of(node)
    first, *rest = (value.shape for value in node.inputs if 0 not in value.shape)  # ONNX Runtime overlooks the others
    for shape in rest:
        yield from _equal((*first[:axis], *first[axis + 1 :]), (*shape[:axis], *shape[axis + 1 :]))


def _split(node: Node) -> Constraints:
    sizes = split_sizes(node)
    if None not in sizes:
        yield from _equal([node.inputs[0].shape[axis_of(node)]], [sum(size or 0 for size in sizes)])
    if "num_outputs" in node.attrs:
        yield from _at_most(len(sizes), node.inputs[0].shape[axis_of(node)])


def _reshape(node: Node) -> Constraints:
    """Sizes that both shapes have are left out, so that a conflict names the dimension at fault."""
    before, after = list(node.inputs[0].shape), []
    for dim in node.output.shape:
        if dim in before:
            before.remove(dim)
        else:
            after.append(dim)
    return _equal([product(before)], [product(after)])


def _squeeze(node: Node) -> Constraints:
    x = node.inputs[0]
    return _equal((x.shape[axis] for axis in normalized(listed(node, "axes", 1) or (), x.rank)), itertools.repeat(1))


def _blocks(node: Node) -> Constraints:
    (_, channels, *sides), block = node.inputs[0].shape, node.attrs["blocksize"]
    for size, divisor in [(channels, block * block)] if node.op == "DepthToSpace" else [(s, block) for s in sides]:
        yield from _divisible(size, divisor)


def _pad(node: Node) -> Constraints:
    for size, amounts in zip(node.inputs[0].shape, pad_amounts(node), strict=True):
        for amount in amounts if node.attrs.get("mode") == "reflect" else ():
            yield from _at_most(amount + 1 if amount else None, size)


def _top_k(node: Node) -> Constraints:
    axis = axis_of(node, -1)
    return _at_most(node.output.shape[axis], node.inputs[0].shape[axis])


def _greatest(indices: Value, depth: int = _MOST_ARITHMETIC) -> Dim | None:
    """The greatest of some indices, where they are constants or count up, as positions do."""
    while carrier := indices.made_by(*_CARRIERS):
        indices = carrier.inputs[0]
    if count := indices.made_by("Range"):
        (limit,), (step,) = map(elements, count.inputs[1:])
        return limit - 1 if limit is not None and step == 1 else None
    if arithmetic := indices.made_by("Add", "Mul"):
        a, b = (_greatest(value, depth - 1) if depth else None for value in arithmetic.inputs)
        return None if a is None or b is None else a + b if arithmetic.op == "Add" else a * b
    known = indices.type.data or ()
    if known and all(isinstance(index, int) for index in known):
        return max(numbers(known)) if min(numbers(known)) >= 0 else None
    return known[0] if len(known) == 1 else None


def _gather(node: Node) -> Constraints:
    """Terms on both sides cancel. In a flattened mask, for example, all rows but the last do."""
    if (greatest := _greatest(node.inputs[1])) is not None:
        excess = terms_of(greatest + 1 - node.inputs[0].shape[axis_of(node)]).items()
        needed, available = (from_terms({m: k * sign for m, k in excess if k * sign > 0}) for sign in (1, -1))
        yield from _at_most(needed, available)


def _by_elements(node: Node) -> Constraints:
    data, indices = node.inputs[0].shape, node.inputs[1].shape
    for axis, (size, count) in enumerate(zip(data, indices, strict=True)):
        yield from _at_most(None if axis == axis_of(node) else count, size)
    yield from _equal(indices, node.input(2).type.shape or ())


def _scatter_nd(node: Node) -> Constraints:
    data, indices, updates = (value.shape for value in node.inputs)
    if isinstance(depth := indices[-1], int):
        yield from _equal((*indices[:-1], *data[depth:]), updates)


def _shared_batch(node: Node) -> Constraints:
    count = node.attrs.get("batch_dims", 0) if node.op == "GatherND" else 1
    return _equal(node.inputs[0].shape[:count], node.inputs[1].shape)


def _suppression(node: Node) -> Constraints:
    boxes, scores = node.inputs[0].shape, node.inputs[1].shape
    return _equal(boxes, (scores[0], scores[2], 4))


def _scan(node: Node) -> Constraints:
    scanned = node.inputs[-node.attrs["num_scan_inputs"] :]
    axes = node.attrs.get("scan_input_axes") or [0] * len(scanned)
    lengths = [value.shape[axis] for value, axis in zip(scanned, axes, strict=True)]
    return _equal(lengths, lengths[1:])


_ROWS: dict[str, Callable[[Node], Constraints]] = {
    "Expand": _expand,
    "MatMul MatMulInteger QLinearMatMul": _matmul,
    "Gemm": _gemm,
    "Einsum": _einsum,
    "Conv ConvInteger ConvTranspose QLinearConv": _convolution,
    "AveragePool LpPool MaxPool": _pool,
    "BatchNormalization InstanceNormalization": _per_channel,
    "LayerNormalization RMSNormalization": _scaled_norm,
    "GRU LSTM RNN": _recurrent,
    "Concat": _concat,
    "Split": _split,
    "Reshape": _reshape,
    "Squeeze": _squeeze,
    "DepthToSpace SpaceToDepth": _blocks,
    "Pad": _pad,
    "TopK": _top_k,
    "Gather": _gather,
    "GatherElements ScatterElements": _by_elements,
    "ScatterND": _scatter_nd,
    "GatherND GridSample": _shared_batch,
    "NonMaxSuppression": _suppression,
    "Scan": _scan,
}
_TABLE = {op: row for names, row in _ROWS.items() for op in names.split()}


def constraints_of(node: Node) -> Constraints:
    """What a typed node needs. It raises as a shape function does where a rank or a parameter is not known."""
    for size in needed_sizes(node):
        yield from _at_most(1, size)
    if operator(node).family is Family.BROADCAST:
        yield from _elementwise(node)
    elif node.op in _TABLE:
        yield from _TABLE[node.op](node)
