"""MatMul, Gemm and the 1×1 Conv as one contraction over labelled axes, and Einsum beside them."""

from __future__ import annotations

import string
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from onnx import TensorProto

from onnxopt.graph import ABSENT, Builder, Node, Value
from onnxopt.layout.labels import Arrangement, Axes, Axis, Blocked, Operand, Role, Signature, positions
from onnxopt.ops.axes.description import Change, Description, Rearranged, is_block_quantized
from onnxopt.ops.einsum import einsum_equation
from onnxopt.ops.windows import conv_geometry

_K, _N = 100, 102  # the contracted label and the second operand's own; apart, so that they never coalesce
_WITH_GEMM = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE)
_WITH_CONV = (TensorProto.FLOAT, TensorProto.FLOAT16)


def is_pointwise_conv(node: Node) -> bool:
    if node.op != "Conv":
        return False
    geometry = conv_geometry(node)
    is_unpadded = geometry.pads is not None and not any(geometry.pads)
    return is_unpadded and {*geometry.kernel, *geometry.strides, geometry.group} == {1}


def _is_matrix(value: Value) -> bool:
    return value.rank == 2 or (value.const is not None and all(dim == 1 for dim in value.shape[2:]))


class _Product(NamedTuple):
    """A batched matrix product: [batch, rows, inner] @ [batch, inner, columns]. A vector has no rows or columns."""

    left: int
    batch: Axes
    rows: Axes
    inner: Axis
    columns: Axes


@dataclass
class _Contraction:
    node: Node
    arranged: Arrangement
    batch_labels: Sequence[int]
    own: tuple[Sequence[int], Sequence[int]]
    """The label of the first operand's rows and of the second's columns, where it has one."""

    def rearrange(self) -> Rearranged:
        node, seed, axes = self.node, self.arranged.seed, self.arranged.axes
        if seed == 2 < len(node.inputs):
            raise Blocked("the value is the bias there")
        if is_block_quantized(node.inputs[1]):
            raise Blocked("its weights are quantized in blocks")
        if any(self.arranged.signature.size(slot, _K) == 1 for slot in (0, 1)):
            raise Blocked("the contracted axis has size 1")
        channel = positions(axes, [_K if seed < 2 else _N])
        if seed != 1 and len(channel) == 1 and self._suits_conv(channel[0]):
            return self._as_conv(channel[0])
        product = self._from_operand() if seed < 2 else self._from_result(0) or self._from_result(1)
        if seed > 1 and axes[1:] == ((),) and node.output.rank == 2 and positions(axes, [_N]):
            product = self._from_result(1)  # a row as a column
        if product is None:
            raise Blocked("a matrix product cannot take that order")
        self._require_whole_matrices(product)
        if len(product.rows) == len(product.columns) == 1 and not product.batch and node.output.dtype in _WITH_GEMM:
            return self._as_gemm(product)
        return self._as_matmul(product)

    def _require_whole_matrices(self, product: _Product) -> None:
        """Refuse to make many tiny products: neither a weight's rows nor the innermost rows may become batch axes."""
        for slot, free in ((product.left, product.rows), (1 - product.left, product.columns)):
            pieces, other = self.arranged.whole(*self.own[slot]), self.node.inputs[1 - slot]
            batched = [piece for axis in product.batch for piece in axis if piece in pieces]
            stays_one_product = slot == product.left and free and (other.rank == 1 or _is_matrix(other))
            if stays_one_product or not self.arranged.spans(slot, tuple(batched)):
                continue
            if self.node.inputs[slot].const or pieces[-1] in batched:
                raise Blocked("the product would fall apart into many small ones")

    def _is_quantized(self) -> bool:
        return any(value.made_by("DequantizeLinear") for value in self.node.inputs)

    def _require_unscaled(self) -> None:
        if any(self.node.attrs.get(name, 1) != 1 for name in ("alpha", "beta")):
            raise Blocked("the Gemm also scales")

    def _suits_conv(self, channel: int) -> bool:
        node, spatial = self.node, len(self.arranged.axes) - 2
        if channel != 1 or node.op == "Conv":
            return channel == 1 and 1 <= spatial <= 3
        weight, bias = node.inputs[1], node.input(2)
        is_linear_layer = weight.const and weight.rank == 2 and (not bias or bias.shape == node.output.shape[-1:])
        return bool(is_linear_layer) and spatial in (2, 3) and node.output.dtype in _WITH_CONV

    def _as_conv(self, channel: int) -> Rearranged:
        self._require_unscaled()
        node, axes, whole = self.node, self.arranged.axes, self.arranged.whole
        k, n = (axes[channel], whole(_N)) if self.arranged.seed == 0 else (whole(_K), axes[channel])
        weight = (n, k, *[()] * (len(axes) - 2))
        bias = [(n,) if value else None for value in node.inputs[2:]]
        change = Change.NONE if node.op == "Conv" else Change.CONTRACTION
        x, result = ((axes[0], group, *axes[2:]) for group in (k, n))
        return Rearranged([x, weight, *bias, result], lambda b, new: [b.op("Conv", *new)], change)

    def _free(self, operand: int) -> Axes:
        return (self.arranged.whole(*self.own[operand]),) if self.own[operand] else ()

    def _from_operand(self) -> _Product | None:
        arranged, seed, axes = self.arranged, self.arranged.seed, self.arranged.axes
        found = positions(axes, [_K])
        before, after = axes[: found[0]], axes[found[-1] + 1 :]
        inner = tuple(piece for axis in axes[found[0] : found[-1] + 1] for piece in axis)
        if len(after) > 1 or any(arranged.spans(1 - seed, axis) for axis in after):
            return None
        free = after or tuple(axis for axis in before[-1:] if not arranged.spans(1 - seed, axis))
        batch = arranged.completed(before if after or not free else before[:-1], self.batch_labels)
        free = free or (((),) if batch else ())
        if after or (len(axes) == 1 and seed == 1):
            return _Product(1 - seed, batch, self._free(1 - seed), inner, free)
        return _Product(seed, batch, free, inner, self._free(1 - seed))

    def _from_result(self, left: int) -> _Product | None:
        """Read the result as [batch, rows, columns], if the operand `left` can supply the rows."""
        arranged, rest = self.arranged, self.arranged.axes
        run = positions(rest, self.own[1 - left])
        start = run[0] if run else len(rest) - 1
        columns: Axes = (tuple(piece for axis in rest[start:] for piece in axis),) if rest else ()
        if columns and arranged.spans(left, columns[0]):
            if run:
                return None
            columns = ()
        elif columns:
            rest = rest[:start]
        rows = tuple(axis for axis in rest[-1:] if not arranged.spans(1 - left, axis))
        batch = rest[: len(rest) - len(rows)]
        return _Product(left, batch, rows, arranged.whole(_K), columns)

    def _as_gemm(self, product: _Product) -> Rearranged:
        """transA and transB absorb any order of the operands, so only the seed is reordered."""
        node, arranged, seed = self.node, self.arranged, self.arranged.seed
        free = {product.left: product.rows[0], 1 - product.left: product.columns[0]}
        left = 0 if seed < 2 else product.left
        shares: list[Axes] = []
        flags = {}
        for slot in (0, 1):
            labels = (arranged.signature.operands[slot] or Operand((), ())).labels
            inner_last = slot == product.left if slot == seed else labels[-1] == _K
            shares.append((free[slot], product.inner) if inner_last else (product.inner, free[slot]))
            flags["transA" if slot == left else "transB"] = int(inner_last != (slot == left)) or None
        if node.op != "Gemm" and self._is_quantized() and (left or any(flags.values())):
            raise Blocked("the operands are quantized")
        result = (free[left], free[1 - left])
        bias = [arranged.trimmed(2, result) if value else None for value in node.inputs[2:]]
        scales = {name: node.attrs.get(name) for name in ("alpha", "beta")}

        def emit(b: Builder, new: list[Value]) -> Sequence[Value]:
            a, c, addend = new[left], new[1 - left], new[2] if bias else ABSENT
            if node.op != "Gemm" and not addend and not any(flags.values()):
                return [b.op("MatMul", a, c)]
            addend = addend or (b.scalar(0, a.dtype) if b.opset < 11 else ABSENT)
            return [b.op("Gemm", a, c, addend, **flags, **scales)]

        change = Change.CONTRACTION if node.op == "Conv" else Change.NONE
        return Rearranged([*shares, *bias, result], emit, change)

    def _as_matmul(self, product: _Product) -> Rearranged:
        self._require_unscaled()
        node, arranged = self.node, self.arranged
        left, batch, rows, inner, columns = product
        if left and self._is_quantized():
            raise Blocked("the operands are quantized")
        rank = node.output.rank

        def share(slot: int, matrix: Axes, *, may_be_vector: bool) -> Axes:
            is_vector = len(matrix) == 1 and not any(arranged.spans(slot, axis) for axis in batch)
            if is_vector and may_be_vector:
                return matrix
            padded = matrix if len(matrix) == 2 else ((), *matrix) if slot == left else (*matrix, ())
            old_rank = -1 if slot and _is_matrix(node.inputs[1]) else rank
            return arranged.broadcast(slot, (*batch, *padded), old_rank, least=2)

        right = share(1 - left, (inner, *columns), may_be_vector=True)
        # TensorRT drops the wrong axis from a vector times a batch of matrices.
        shares = {left: share(left, (*rows, inner), may_be_vector=len(right) <= 2), 1 - left: right}
        rows, columns = (
            free or (((),) if len(shares[slot]) > 1 else ()) for slot, free in ((left, rows), (1 - left, columns))
        )
        result = (*batch, *rows, *columns)
        bias = [arranged.trimmed(2, result) if value else None for value in node.inputs[2:]]

        def emit(b: Builder, new: list[Value]) -> Sequence[Value]:
            y = b.op("MatMul", new[left], new[1 - left])
            return [b.op("Add", y, new[2]) if any(new[2:]) else y]

        change = Change.CONTRACTION if left or node.op == "Conv" else Change.NONE
        return Rearranged([shares[0], shares[1], *bias, result], emit, change)


def _describe(node: Node, operands: Sequence[Operand | None], batch: Sequence[int], rows: Sequence[int]) -> Description:
    own = (rows, [_N] if operands[1] and _N in operands[1].labels else [])
    signature = Signature(tuple(operands), {_K: Role.REDUCED})
    return Description(signature, lambda arranged: _Contraction(node, arranged, batch, own).rearrange())


def matmul(node: Node) -> Description:
    a, b = node.inputs
    count = max(a.rank, b.rank, 2) - 2
    rows, columns = (count,) * (a.rank > 1), (_N,) * (b.rank > 1)
    of_a = (*range(count - max(a.rank - 2, 0), count), *rows, _K)
    of_b = (*range(count - max(b.rank - 2, 0), count), _K, *columns)
    result = Operand(node.output.shape, (*range(count), *rows, *columns))
    return _describe(node, [Operand(a.shape, of_a), Operand(b.shape, of_b), result], range(count), rows)


def gemm(node: Node) -> Description:
    a = Operand(node.inputs[0].shape, (_K, 0) if node.attrs.get("transA") else (0, _K))
    b = Operand(node.inputs[1].shape, (_N, _K) if node.attrs.get("transB") else (_K, _N))
    bias = [Operand(c.shape, (0, _N)[2 - c.rank :]) if c else None for c in node.inputs[2:]]
    return _describe(node, [a, b, *bias, Operand(node.output.shape, (0, _N))], (), (0,))


def conv(node: Node) -> Description:
    if not is_pointwise_conv(node) or node.inputs[1].made_by("DequantizeLinear"):
        raise Blocked("Conv needs the channels second")
    x, weight = node.inputs[:2]
    spatial = range(2, x.rank)
    bias = [Operand(value.shape, (_N,)) if value else None for value in node.inputs[2:]]
    data, result = Operand(x.shape, (0, _K, *spatial)), Operand(node.output.shape, (0, _N, *spatial))
    return _describe(node, [data, Operand(weight.shape[:2], (_N, _K)), *bias, result], (), (x.rank - 1,))


def einsum(node: Node) -> Description:
    equation = einsum_equation(node)
    terms = [*equation.inputs, equation.output]
    if any(len(set(term)) < len(term) for term in terms):
        raise Blocked("the Einsum takes a diagonal")
    label = {letter: at for at, letter in enumerate(dict.fromkeys(equation.output + "".join(terms)))}
    values = [*node.inputs, node.output]
    operands = [Operand(v.shape, tuple(map(label.__getitem__, term))) for v, term in zip(values, terms, strict=True)]
    summed = {at: Role.REDUCED for letter, at in label.items() if letter not in equation.output}

    def rearrange(arranged: Arrangement) -> Rearranged:
        axis_with = {piece: axis for axis in arranged.axes for piece in axis}
        shares = [
            arranged.axes
            if slot == arranged.seed
            else tuple(dict.fromkeys(axis_with.get(piece, (piece,)) for piece in arranged.whole(*operand.labels)))
            for slot, operand in enumerate(operands)
        ]
        letters = iter(string.ascii_letters)
        input_axes = dict.fromkeys(axis for share in shares[:-1] for axis in share)
        letter = {axis: next(letters) for axis in input_axes if axis}
        inputs = ["".join(letter.get(axis) or next(letters) for axis in share) for share in shares[:-1]]
        needed = {letter[a] for a in letter if a in shares[-1] or any(arranged.signature.sizes(i) for i, _ in a)}
        units = (a for a in dict.fromkeys("".join(inputs)) if a not in needed)  # the result's can be any of these
        result = [(axis, letter.get(axis) or next(units, "")) for axis in shares[-1]]
        shares[-1] = tuple(axis for axis, name in result if name)
        text = f"{','.join(inputs)}->{''.join(name for _, name in result)}"
        return Rearranged(shares, lambda b, new: [b.op("Einsum", *new, equation=text)])

    return Description(Signature(tuple(operands), summed), rearrange)
