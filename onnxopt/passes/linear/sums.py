"""Sums of products with constant matrices, as in the gates of a recurrent cell."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from onnxopt.graph import Array, Node, Tensor, Value
from onnxopt.ops import axis_of, split_sizes
from onnxopt.ops.parameters import numbers
from onnxopt.passes.rules import Refusal, Rewrite, Rewriter, rule

_DEPTH = 8


class Columns(NamedTuple):
    """Some columns of a constant matrix, or of a bias."""

    constant: Value
    is_transposed: bool
    start: int

    def of(self, array: Array, width: int) -> Array:
        return (array.T if self.is_transposed else array)[..., self.start : self.start + width]


class ProductSum(NamedTuple):
    """The sum of x @ W over some values x, and of biases."""

    products: tuple[tuple[Value, Columns], ...]
    biases: tuple[Columns, ...]


def product_sum(value: Value, start: int = 0, depth: int = _DEPTH) -> ProductSum | None:
    """Columns of a matrix from `start` on, as an affine function."""
    node = value.producer
    if value.const:
        return (
            ProductSum((), (Columns(value, False, start),)) if value.shape[:-1] in ((), (1,)) and value.rank else None
        )
    if not node or not depth or value.rank != 2:
        return None
    if node.op == "Split" and axis_of(node) == 1:
        offset = sum(numbers(split_sizes(node))[: node.outputs.index(value)])
        return product_sum(node.inputs[0], start + offset, depth - 1)
    if node.op in ("MatMul", "Gemm") and node.inputs[1].const and node.inputs[1].rank == 2:
        if node.attrs.get("transA") or node.attrs.get("alpha", 1) != 1 or node.attrs.get("beta", 1) not in (0, 1):
            return None
        own = ((node.inputs[0], Columns(node.inputs[1], bool(node.attrs.get("transB")), start)),)
        addends = node.inputs[2:] if node.attrs.get("beta", 1) else []
    elif node.op in ("Add", "Sum"):
        own, addends = (), node.inputs  # type: ignore[assignment]
    else:
        return None
    parts = [product_sum(v, start, depth - 1) if v.shape[-1:] == value.shape[-1:] else None for v in addends if v]
    known = [part for part in parts if part]
    if len(known) < len(parts):
        return None
    return ProductSum(own + sum((part.products for part in known), ()), sum((part.biases for part in known), ()))


def _whole_sum(product: Node) -> tuple[Value, ProductSum] | None:
    """The largest sum that a product is a term of, and that alone reads it."""
    found, value = None, product.output
    for _ in range(_DEPTH):
        if not (terms := product_sum(value)):
            break
        found, reader = (value, terms), value.sole_consumer
        is_addend = reader and (reader.op in ("Add", "Sum") or (reader.op == "Gemm" and reader.input(2) is value))
        if not reader or not is_addend or reader.graph is not product.graph:
            break
        value = reader.output
    return found


@rule("MatMul", "Gemm", enables=("shuffles",))
def join_products(node: Node, rw: Rewriter) -> Rewrite:
    """x @ W + h @ R + b -> concat(x, h) @ [W; R] + b, in all the sums that share those weights."""
    weight = node.inputs[1]
    if not weight.const or node.output.dtype not in (TensorProto.FLOAT, TensorProto.FLOAT16):
        return Refusal("its weights are not constant")
    if next(iter(weight.uses))[0] is not node or not (own := _whole_sum(node)) or len(own[1].products) != 2:
        return Refusal("it is not the first term of a sum of two products")
    blocks, biases = [columns for _, columns in own[1].products], own[1].biases
    sums = [found for reader in weight.consumers if reader.graph is node.graph and (found := _whole_sum(reader))]
    alike = [
        (value, terms) for value, terms in sums if ([c for _, c in terms.products], terms.biases) == (blocks, biases)
    ]
    if any(x.rank != 2 or x.shape[0] != value.shape[0] for value, terms in alike for x, _ in terms.products):
        return Refusal("a term is broadcast")
    width = numbers(own[0].shape[1:])[0]

    def joined(parts: Sequence[Columns], rows: int, join: Callable[[list[Array]], Array]) -> Value:
        def build(*arrays: Array) -> Array:
            return join([part.of(array, width).reshape(-1, width) for part, array in zip(parts, arrays, strict=True)])

        return rw.constant(Tensor.derived((rows, width), build, *(p.constant.const for p in parts if p.constant.const)))

    matrix = joined(blocks, sum(numbers(x.shape[1] for x, _ in own[1].products)), np.concatenate)
    bias = [joined(biases, 1, lambda rows: np.sum(rows, axis=0))] if biases else []
    return {
        value: rw.op(
            "Gemm" if bias else "MatMul", rw.op("Concat", *(x for x, _ in terms.products), axis=1), matrix, *bias
        )
        for value, terms in alike
    }
