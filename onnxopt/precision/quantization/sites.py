"""The places where a model can have fewer bits: products and convolutions with stored weights, and tables."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from onnx import TensorProto

from onnxopt.graph import Array, Graph, Node, Tensor, Value
from onnxopt.ops import permutation
from onnxopt.passes.projection import Projection

_LEAST_PRODUCT, _LEAST_TABLE = 1 << 10, 1 << 16  # elements


@dataclass(frozen=True, eq=False)
class Site:
    """What takes one form: all the products of one activation, or one convolution, or all the lookups in one table."""

    x: Value
    """The activation or the table."""
    heads: tuple[Node, ...]
    """The products, the convolution or the lookups."""
    nodes: tuple[Node, ...]
    """Those with what they absorb, such as a bias, in order."""
    results: tuple[Value, ...]
    """One for each head."""
    projections: tuple[Projection, ...] = ()

    @property
    def is_table(self) -> bool:
        return not self.projections

    @property
    def is_conv(self) -> bool:
        """A pointwise one over a single pixel, as in a classifier's head, counts as a product."""
        return self.heads[0].op == "Conv" and not self.is_pixel

    @property
    def is_pixel(self) -> bool:
        first = self.projections[0] if self.projections else None
        if not first or not first.is_conv or not first.is_pointwise or first.groups > 1:
            return False
        return all(size == 1 for size in first.output.shape[2:])

    @property
    def axis(self) -> int:
        """Of the activation's channels."""
        return 1 if self.heads[0].op == "Conv" else -1

    @property
    def weights(self) -> list[Tensor]:
        return [self.x.const] if self.x.const else [projection.weight for projection in self.projections]


def stored(value: Value) -> Tensor | None:
    """A constant, also behind the Transposes and Casts that are left for the runtime to fold."""
    node = value.made_by("Transpose", "Cast")
    if value.const or not node or not (source := stored(node.inputs[0])):
        return value.const
    if node.op == "Cast":
        return Tensor.derived(source.shape, np.asarray, source, dtype=value.dtype)
    perm = permutation(node)
    return Tensor.derived([source.shape[axis] for axis in perm], lambda array: array.transpose(perm), source)


def matrix(projection: Projection) -> Array:
    """The weights as [inputs, filters], where the channels are the fastest axis of a window, as runtimes sum them."""
    by_filter = projection.matrices(projection.weight.array())
    return by_filter.transpose(2, 1, 0).reshape(-1, projection.filters)


def bias(projection: Projection) -> Array:
    vector = projection.bias.array().reshape(-1) if projection.bias else np.zeros(projection.filters)
    return vector.astype(np.float32)


def find_sites(graph: Graph, dtype: int) -> Iterator[Site]:
    """The tables, and the products of one float type, outside of branches and loops. The types must be inferred."""
    products: dict[Value, list[Projection]] = {}
    lookups: dict[Value, list[Node]] = {}
    for node in graph.sorted():
        if node.op == "Gather" and _is_table(node.inputs[0]) and node.attrs.get("axis", 0) in (0, -2):
            lookups.setdefault(node.inputs[0], []).append(node)
        elif (projection := _projection(node, dtype)) and projection.is_conv:
            yield _site_of([projection])
        elif projection and projection.weight.size >= _LEAST_PRODUCT:
            products.setdefault(projection.x, []).append(projection)
    yield from map(_site_of, products.values())
    for table, nodes in lookups.items():
        yield Site(table, tuple(nodes), tuple(nodes), tuple(node.output for node in nodes))


def _is_table(value: Value) -> bool:
    if not value.const or value.dtype not in (TensorProto.FLOAT, TensorProto.FLOAT16):
        return False
    return len(value.const.shape) == 2 and value.const.size >= _LEAST_TABLE


def _projection(node: Node, dtype: int) -> Projection | None:
    if node.op not in ("MatMul", "Gemm", "Conv") or node.output.dtype != dtype:
        return None
    return Projection.of(node, stored)


def _site_of(projections: Sequence[Projection]) -> Site:
    heads = tuple(projection.node for projection in projections)
    nodes = dict.fromkeys(node for each in projections for node in (each.node, each.output.producer) if node)
    results = tuple(projection.output for projection in projections)
    return Site(projections[0].x, heads, tuple(nodes), results, tuple(projections))
