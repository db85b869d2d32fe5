"""The places where a model can have fewer bits: products and convolutions with stored weights, and tables."""

from __future__ import annotations

from collections.abc import Container, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from onnx import TensorProto

from onnxopt.analysis import walks
from onnxopt.graph import Array, Builder, Graph, Node, Tensor, Value
from onnxopt.ops import permutation
from onnxopt.passes.projection import Projection
from onnxopt.precision.quantization.statistics import Probe

_LEAST_PRODUCT, _LEAST_TABLE = 1 << 10, 1 << 16  # elements


@dataclass(eq=False)
class Weight:
    """A stored tensor, as several nodes may read it. It is rounded once for all of them, and stored once."""

    tensor: Tensor
    readers: int = 0


@dataclass(frozen=True, eq=False)
class Site:
    """What takes one form within one graph: all the products of one activation, a convolution, or a table's lookups.

    A target may make sites of other nodes too, such as a recurrence or a product of two activations.
    """

    x: Value
    """The activation or the table."""
    heads: tuple[Node, ...]
    """The products, the convolution or the lookups."""
    nodes: tuple[Node, ...]
    """Those with what they absorb, such as a bias, in order."""
    results: tuple[Value, ...]
    """One for each product, convolution or lookup."""
    weights: tuple[Weight, ...]
    """Likewise."""
    projections: tuple[Projection, ...] = ()

    @property
    def graph(self) -> Graph:
        return self.heads[0].graph

    @property
    def probe(self) -> Probe:
        """Watches its activation, or the rows that it looks up, whenever it runs."""
        watched = self.results[0] if self.is_table else self.x
        return Probe(watched, self.axis, subgraph=self.graph if self.graph.owner else None)

    @property
    def is_table(self) -> bool:
        return self.x.const is not None

    @property
    def is_conv(self) -> bool:
        """A pointwise one over a single pixel, as in a classifier's head, counts as a product."""
        return self.heads[0].op.startswith("Conv") and not self.is_pixel

    @property
    def is_depthwise(self) -> bool:
        """Whether it is a convolution with one filter for each of several channels."""
        return any(each.channels == 1 and each.filters == each.groups > 1 for each in self.projections)

    @property
    def is_transposed(self) -> bool:
        return self.heads[0].op == "ConvTranspose"

    @property
    def is_product(self) -> bool:
        return bool(self.projections) and not self.is_conv

    @property
    def is_pixel(self) -> bool:
        return bool(self.projections) and _is_pixel(self.projections[0])

    @property
    def axis(self) -> int:
        """Of the activation's channels."""
        return 1 if self.heads[0].op.startswith("Conv") else -1

    def copy(self, builder: Builder) -> list[Value]:
        """Build its nodes again as they are, and return their results."""
        copies: dict[Value, Value] = {}
        for node in self.nodes:
            copy = builder.like(node, *(copies.get(value, value) for value in node.inputs))
            copies.update(zip(node.outputs, copy.outputs, strict=True))
        return [copies[result] for result in self.results]

    def weight_bytes(self, bits: float | None = None) -> float:
        """Its share of the weights that it reads, as they are or with so many bits."""
        return sum(
            (weight.tensor.size * bits / 8 if bits else weight.tensor.nbytes) / weight.readers
            for weight in self.weights
        )


def _is_pixel(projection: Projection) -> bool:
    if projection.node.op != "Conv" or not projection.is_pointwise or projection.groups > 1:
        return False
    return all(size == 1 for size in projection.output.shape[2:])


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


def find_sites(graphs: Iterable[Graph], dtype: int, kept: Container[Node] = ()) -> list[Site]:
    """The tables, and the products of one float type that are not kept, in these graphs. The types must be inferred."""
    weights = _Weights()
    return [site for graph in graphs for site in _sites_in(graph, dtype, kept, weights)]


def sharing_weights(sites: Iterable[Site]) -> list[list[Site]]:
    """The sites in groups, such that all the readers of a weight are in one."""
    return walks.connected(sites, lambda site: site.weights)


class _Weights:
    """Gives the same Weight to all the nodes that read one tensor in one way."""

    def __init__(self) -> None:
        self._known: dict[Hashable, Weight] = {}

    def of_table(self, table: Value) -> Weight:
        assert table.const
        return self._read(table.const, table.const)

    def of_projection(self, projection: Projection) -> Weight:
        value, axes = projection.node.inputs[1], list(range(len(projection.weight.shape)))
        if projection.node.attrs.get("transB"):
            axes.reverse()
        while not value.const and (node := value.producer):
            if node.op == "Transpose":
                axes = [permutation(node)[axis] for axis in axes]
            value = node.inputs[0]
        return self._read((value.const, *axes, projection.groups, _is_pixel(projection)), projection.weight)

    def _read(self, key: Hashable, tensor: Tensor) -> Weight:
        weight = self._known.setdefault(key, Weight(tensor))
        weight.readers += 1
        return weight


def _sites_in(graph: Graph, dtype: int, kept: Container[Node], weights: _Weights) -> Iterator[Site]:
    products: dict[Value, list[Projection]] = {}
    lookups: dict[Value, list[Node]] = {}
    for node in graph.sorted():
        if node.op == "Gather" and _is_table(node.inputs[0]) and node.attrs.get("axis", 0) in (0, -2):
            lookups.setdefault(node.inputs[0], []).append(node)
        elif (projection := _projection(node, dtype)) and projection.is_conv:
            yield _site_of([projection], weights)
        elif projection and projection.weight.size >= _LEAST_PRODUCT and node not in kept:
            products.setdefault(projection.x, []).append(projection)
    for projections in products.values():
        yield _site_of(projections, weights)
    for table, nodes in lookups.items():
        results = tuple(node.output for node in nodes)
        yield Site(table, tuple(nodes), tuple(nodes), results, tuple(weights.of_table(table) for _ in nodes))


def _is_table(value: Value) -> bool:
    if not value.const or value.dtype not in (TensorProto.FLOAT, TensorProto.FLOAT16):
        return False
    return len(value.const.shape) == 2 and value.const.size >= _LEAST_TABLE


def _projection(node: Node, dtype: int) -> Projection | None:
    if node.op not in ("MatMul", "Gemm", "Conv") or node.output.dtype != dtype:
        return None
    return Projection.of(node, stored)


def _site_of(projections: Sequence[Projection], weights: _Weights) -> Site:
    heads = tuple(projection.node for projection in projections)
    nodes = dict.fromkeys(node for each in projections for node in (each.node, each.output.producer) if node)
    results = tuple(projection.output for projection in projections)
    read = tuple(map(weights.of_projection, projections))
    return Site(projections[0].x, heads, tuple(nodes), results, read, tuple(projections))
