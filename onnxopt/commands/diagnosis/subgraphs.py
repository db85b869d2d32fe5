"""Any set of a model's nodes as a model for TensorRT, with the ranges of sizes that it has in the whole."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

import onnx
from onnx import TensorProto, helper

from onnxopt.analysis.blockers.sizes import host_values
from onnxopt.analysis.shapes import Shapes
from onnxopt.graph import Value, load, save
from onnxopt.graph.excerpts import keep_between
from onnxopt.graph.types import FLOATS
from onnxopt.runtime.tensorrt.options import Profile, Span
from onnxopt.symbolic import Atom, Dim, Expr, evaluate

_AT_THE_INTERFACE = FLOATS | {TensorProto.BOOL, TensorProto.INT32, TensorProto.INT64}
_SIZES_FROM_DATA = (8, 16, 32)
"""The range of a size that only a run can tell, where it becomes that of an input."""


class Subgraphs:
    """The subgraphs of one model. A node is given by its position in `nodes`, and takes its own subgraphs along."""

    def __init__(self, path: Path, profiles: Sequence[Profile]) -> None:
        Shapes(model := load(path))
        self._path, self._profiles, self._graph = path, profiles, model.graph
        self.nodes = model.graph.sorted()
        self._positions = {node: position for position, node in enumerate(self.nodes)}
        self._host = host_values(model.graph)
        self._size_names: dict[Dim, str] = {}

    def _may_be_input(self, value: Value) -> bool:
        """TensorRT treats constants, shape arithmetic and quantized values otherwise than it does inputs."""
        is_plain = value.type.shape is not None and value.dtype in _AT_THE_INTERFACE
        return is_plain and not value.const and value not in self._host and not value.made_by("DequantizeLinear")

    def closure(self, positions: Iterable[int]) -> frozenset[int]:
        """These nodes, and those that make what cannot be given to them as an input."""
        found, pending = set[int](), list(positions)
        while pending:
            if (position := pending.pop()) not in found:
                found.add(position)
                operands = (value for value in self.nodes[position].operands() if not self._may_be_input(value))
                pending += (self._positions[value.producer] for value in operands if value.producer)
        return frozenset(found)

    def write(self, closure: Collection[int], destination: Path) -> list[Profile]:
        """Save these nodes as a model. Gives its profiles."""
        nodes = [self.nodes[position] for position in sorted(closure)]
        made = dict.fromkeys(value for node in nodes for value in node.outputs if value.name)
        read = dict.fromkeys(value for node in nodes for value in node.operands() if value and not value.const)
        inputs = [value for value in read if value not in made]
        outputs = [value for value in made if value in self._graph.outputs or self._is_last(value, read)]
        model = load(self._path)
        defined = (*model.graph.inputs, *(value for node in model.graph.nodes for value in node.outputs))
        copies = {value.name: value for value in defined}
        keep_between(
            model.graph,
            {copies[value.name]: self._declaration(value) for value in inputs},
            {copies[value.name]: self._declaration(value) for value in outputs},
        )
        save(model, destination)
        return [self._profile(whole, inputs) for whole in self._profiles]

    @staticmethod
    def _is_last(value: Value, read: Collection[Value]) -> bool:
        return bool(value.uses) and value not in read and not value.const

    def _declaration(self, value: Value) -> onnx.ValueInfoProto:
        shape = None if value.type.shape is None else [self._declared(size) for size in value.shape]
        return helper.make_tensor_value_info(value.name or "", value.dtype, shape)

    def _declared(self, size: Dim) -> int | str:
        if isinstance(size, int):
            return size
        is_symbol = size.atom and size.atom.kind == "symbol"
        return self._size_names.setdefault(size, str(size) if is_symbol else f"size_{len(self._size_names)}")

    def _profile(self, whole: Profile, inputs: Sequence[Value]) -> Profile:
        symbols: dict[Atom, Sequence[int]] = {}
        for value in self._graph.inputs:
            ranges = zip(*whole.shapes.get(value.name or "", ()), strict=True)
            for size, ends in zip(value.type.shape or (), ranges, strict=False):
                if isinstance(size, Expr) and size.atom:
                    symbols[size.atom] = ends
        names = [value.name or "" for value in inputs if not value.default]
        shapes = {value.name or "": _span(value, symbols) for value in inputs if value.producer}
        shapes |= {name: whole.shapes[name] for name in names if name in whole.shapes}
        return Profile(shapes, {name: whole.values[name] for name in names if name in whole.values})


def _span(value: Value, symbols: Mapping[Atom, Sequence[int]]) -> Span:
    def at(size: Dim, end: int) -> int:
        return max(evaluate(size, lambda leaf: symbols.get(leaf, _SIZES_FROM_DATA)[end]), 0)

    ranges = [sorted(at(size, end) for end in range(3)) for size in value.shape]
    return Span(*(tuple(ends[end] for ends in ranges) for end in range(3)))
