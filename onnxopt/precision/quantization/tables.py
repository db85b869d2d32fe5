"""Tables in eight bits, with a step for each row. They are much of a language model's size."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np
from onnx import TensorProto

from onnxopt.analysis import walks
from onnxopt.graph import Array, Value
from onnxopt.precision.quantization.forms import Form, Offer, Writer
from onnxopt.precision.quantization.sites import Site
from onnxopt.precision.quantization.weights import Grid, round_weights


class _Rows(Form):
    name, ns = "int8 table", 0.0

    def __init__(self, site: Site) -> None:
        self._site = site
        self.bytes = site.weights[0].size

    @functools.cached_property
    def _rounded(self) -> tuple[Array, Array]:
        table = self._site.weights[0].array().T
        codes, steps, _ = round_weights(table, np.ones(1), np.zeros(1, np.float32), Grid(TensorProto.INT8), ())
        return np.ascontiguousarray(codes.T), steps.T

    def write(self, writer: Writer) -> Sequence[Value]:
        dtype = self._site.x.dtype
        codes, steps = writer.constant(self._rounded[0]), writer.floats(self._rounded[1], dtype)

        def lookup(indices: Value) -> Value:
            rows = writer.op("Cast", writer.op("Gather", codes, indices), to=dtype)
            return writer.op("Mul", rows, writer.op("Gather", steps, indices))

        return [lookup(node.inputs[1]) for node in self._site.heads]


class _Tied(Form):
    """A language model's head often has the table for its weights. The lookups then read the head's codes."""

    name, ns, bytes = "int8 table, shared with a product", 0.0, 0
    noise = 4.0  # those codes were rounded for the product's sake

    def __init__(self, site: Site, head: Site, own: Form) -> None:
        self._site, self._head, self._own = site, head, own

    def write(self, writer: Writer) -> Sequence[Value]:
        if (form := writer.chosen.get(self._head)) is None:  # the float table stays anyway
            return [writer.like(node, *node.inputs).output for node in self._site.heads]
        results, width = [], writer.ints(self._site.weights[0].shape[1:])
        for indices in (node.inputs[1] for node in self._site.heads):
            if (rows := form.rows(writer, writer.op("Reshape", indices, writer.ints([-1])))) is None:
                return self._own.write(writer)
            results.append(writer.op("Reshape", rows, writer.op("Concat", writer.op("Shape", indices), width, axis=0)))
        return results


def table_offer(site: Site, products: Sequence[Offer] = ()) -> Offer:
    """`products` are those whose weights it may share."""
    if not np.isfinite(site.weights[0].array()).all():
        return Offer(site, [], float_ns=0)
    own = _Rows(site)
    tied = [_Tied(site, offer.site, own) for offer in products if offer.forms and _is_tied(site, offer.site)]
    return Offer(site, [*tied[:1], own], float_ns=0)


def _is_tied(table: Site, product: Site) -> bool:
    """Whether the table's rows are the filters of the site's first product. A square one might be either way round."""
    first, (rows, width) = product.projections[0], table.weights[0].shape
    is_alike = first.x.dtype == table.x.dtype and rows != width and first.filters == rows
    return is_alike and walks.source(first.node.inputs[1], "Transpose", "Cast") is table.x
