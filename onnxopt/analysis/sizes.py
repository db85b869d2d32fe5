"""Example sizes, which turn symbolic shapes into numbers that a cost model can weigh."""

from __future__ import annotations

import math
from collections.abc import Mapping

from onnxopt.graph import ABSENT, Model, Type, Value
from onnxopt.graph.types import bits
from onnxopt.symbolic import Atom, Dim, Expr, evaluate

_BATCH, _LENGTH, _IMAGE_SIDE = 1, 128, 224


class ExampleSizes:
    """The user's sizes, and typical ones for the rest: a batch of one, a short sequence, a small image."""

    def __init__(self, model: Model, given: Mapping[str, int]) -> None:
        self._sizes = dict(given)
        for value in model.graph.inputs:
            shape = value.type.shape or ()
            for axis, dim in enumerate(shape):
                if isinstance(dim, Expr) and dim.atom:
                    typical = _BATCH if axis == 0 and len(shape) > 1 else _IMAGE_SIDE if len(shape) == 4 else _LENGTH
                    self._sizes.setdefault(dim.atom.name, typical)
        self._dims: dict[Dim, int] = {}
        self._elements: dict[Type, int] = {}
        self._bytes: dict[Type, int] = {}

    def _size_of(self, atom: Atom) -> int:
        return self._sizes.get(atom.name, _LENGTH)

    def dim(self, dim: Dim) -> int:
        if isinstance(dim, int):
            return dim
        if dim not in self._dims:
            self._dims[dim] = max(evaluate(dim, self._size_of), 1)
        return self._dims[dim]

    def elements(self, value: Value) -> int:
        if (count := self._elements.get(value.type)) is None:
            shape = value.type.shape
            count = self._elements[value.type] = _LENGTH if shape is None else math.prod(map(self.dim, shape))
        return count

    def bytes(self, value: Value) -> int:
        if (count := self._bytes.get(value.type)) is None:
            count = self._bytes[value.type] = self.elements(value) * bits(value.dtype) // 8
        return 0 if value is ABSENT else count
