"""Building a subgraph. A node's subgraphs never change, so a rule makes new ones."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence

import onnx
from onnx import helper

from onnxopt.graph import ABSENT, Graph, NotConstant, Value
from onnxopt.passes.cleanup.branches import copy_nodes
from onnxopt.passes.rules import Rewriter


def declaration(value: Value, original: onnx.ValueInfoProto | None = None) -> onnx.ValueInfoProto:
    """The declared type of a subgraph's input or output.

    The original is kept unless its rank is wrong, since a runtime takes the shape of an empty scan output from it.
    """
    rank = None if value.type.shape is None else value.rank
    if original is not None:
        declared = original.type.tensor_type
        if rank is None or not declared.HasField("shape") or len(declared.shape.dim) == rank:
            return original
    if value.type.container:
        return helper.make_value_info("", onnx.TypeProto.FromString(value.type.container))
    return helper.make_tensor_value_info("", value.dtype, () if rank == 0 else None)


class Subgraph:
    """Builds a subgraph, which may start as a copy of another. `copies` maps the source's values to the new ones."""

    def __init__(self, rw: Rewriter, source: Graph | None = None, bound: Mapping[Value, Value] | None = None) -> None:
        """`bound` replaces some inputs of the source with values from outside."""
        self.rw = rw
        self.graph = Graph(rw.graph.journal, source.shell if source else None)
        self.copies = dict(bound or {})
        self._declarations: dict[Value, onnx.ValueInfoProto] = {}
        if source:
            self._copy(source)

    def _copy(self, source: Graph) -> None:
        if source.sparse:
            raise NotConstant("the subgraph has sparse initializers")
        for value in source.inputs:
            if value not in self.copies:
                self.copies[value] = copy = Value(value.name)
                copy.type, copy.info = value.type, declaration(value, value.info)
        copy_nodes(source, self.graph, self.copies)
        self._declarations = dict(zip(map(self.copy_of, source.outputs), source.output_infos, strict=True))

    def copy_of(self, value: Value) -> Value:
        return self.copies.get(value, value)

    @contextlib.contextmanager
    def building(self) -> Iterator[None]:
        """Within the block, the rewriter adds its nodes to this subgraph."""
        outer, self.rw.graph = self.rw.graph, self.graph
        try:
            yield
        finally:
            self.rw.graph = outer

    def finish(self, outputs: Sequence[Value], inputs: Sequence[Value] = ()) -> Graph:
        infos = [onnx.ValueInfoProto(name=f"result{slot}") for slot in range(len(outputs))]
        for info, value in zip(infos, outputs, strict=True):
            info.type.CopyFrom(declaration(value, self._declarations.get(value)).type)
        self.graph.inputs = list(inputs)
        self.graph.set_outputs([ABSENT] * len(outputs), infos)
        for slot, value in enumerate(outputs):  # one at a time, so that the journal can take them back
            self.graph.set_input(self.graph.sink, slot, value)
        return self.graph
