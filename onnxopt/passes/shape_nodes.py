"""Builds the fewest nodes that compute symbolic dimensions at run time, and the simplest Reshape to a shape."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from onnxopt.graph import NotConstant, Value
from onnxopt.ops.reshapes import left_over
from onnxopt.passes.rules import Rewriter
from onnxopt.passes.twins import Twins
from onnxopt.symbolic import Atom, Dim, Expr, Shape, divide_exactly, is_resolved, less_equal, product
from onnxopt.symbolic.polynomial import from_atom

_SHAPE_RANGE_OPSET, ALLOW_ZERO_OPSET, _INTEGER_EXTREMA_OPSET = 15, 14, 12


class _Step(NamedTuple):
    op: str
    operands: tuple[_Tree, ...]
    attrs: tuple[tuple[str, int], ...] = ()


class _Numbers(NamedTuple):
    content: int | tuple[int, ...]


_Tree: TypeAlias = Value | _Numbers | _Step


class _Unavailable(Exception):
    """No source has a dimension, nor the dimensions that it is made of."""


class _Planner:
    """Plans an expression tree over the shapes of `sources`. It prefers the earlier sources."""

    def __init__(self, sources: Sequence[Value], opset: int, scalar: bool) -> None:
        self._opset, self._scalar = opset, scalar
        self._places: dict[Dim, tuple[Value, int]] = {}
        for source in sources:
            for axis, dim in enumerate(source.type.shape or ()):
                if isinstance(dim, Expr):
                    self._places.setdefault(dim, (source, axis))
        self._whole = {source.type.shape: source for source in reversed(sources)}

    def vector(self, dims: Shape) -> _Tree:
        if self._scalar:
            return self._dim(dims[0])
        if dims in self._whole:
            return _Step("Shape", (self._whole[dims],))
        parts: list[_Tree] = []
        for source, group in itertools.groupby(dims, self._source):
            run = list(group)
            if source is not None:
                parts.append(self._read(source, [self._places[dim][1] for dim in run]))
                continue
            for is_number, alike in itertools.groupby(run, lambda dim: isinstance(dim, int)):
                if is_number:
                    parts.append(_Numbers(tuple(dim for dim in alike if isinstance(dim, int))))
                else:
                    parts += map(self._dim, alike)
        return parts[0] if len(parts) == 1 else _Step("Concat", tuple(parts), (("axis", 0),))

    def _source(self, dim: Dim) -> Value | None:
        return self._places[dim][0] if dim in self._places else None

    def _read(self, source: Value, axes: list[int]) -> _Tree:
        whole = _Step("Shape", (source,))
        if self._scalar:
            return _Step("Gather", (whole, _Numbers(axes[0])))
        if axes == list(range(source.rank)):
            return whole
        if self._opset >= _SHAPE_RANGE_OPSET and axes == list(range(axes[0], axes[-1] + 1)):
            return _Step("Shape", (source,), (("start", axes[0]), ("end", axes[-1] + 1)))
        return _Step("Gather", (whole, _Numbers(tuple(axes))))

    def _dim(self, dim: Dim) -> _Tree:
        if isinstance(dim, int):
            return _Numbers(dim if self._scalar else (dim,))
        if dim in self._places:
            source, axis = self._places[dim]
            return self._read(source, [axis])
        try:
            return self._function(dim.atom) if dim.atom else self._polynomial(dim)
        except _Unavailable:
            for known in self._places:
                for op, factor in (("Mul", divide_exactly(dim, known)), ("Div", divide_exactly(known, dim))):
                    if isinstance(factor, int) and factor > 1:
                        return _Step(op, (self._dim(known), self._dim(factor)))
            raise

    def _polynomial(self, dim: Expr) -> _Tree:
        (monomial, k), *rest = sorted(dim.terms.items(), key=lambda term: term[1] < 0)
        total = self._term(monomial, k)
        for monomial, k in rest:
            total = _Step("Add" if k > 0 else "Sub", (total, self._term(monomial, abs(k))))
        return total

    def _term(self, monomial: Sequence[Atom], k: int) -> _Tree:
        factors: list[Dim] = [*map(from_atom, monomial), *([k] if k != 1 or not monomial else [])]
        return functools.reduce(lambda a, b: _Step("Mul", (a, b)), map(self._dim, factors))

    def _function(self, atom: Atom) -> _Tree:
        # Div rounds towards zero, which is down only where no operand is negative.
        if atom.kind == "div" and all(less_equal(0, arg) for arg in atom.args):
            return _Step("Div", tuple(map(self._dim, atom.args)))
        if atom.kind in ("min", "max") and self._opset >= _INTEGER_EXTREMA_OPSET:
            return _Step(atom.kind.title(), tuple(map(self._dim, atom.args)))
        raise _Unavailable


def _steps(tree: _Tree) -> Iterator[_Step]:
    if isinstance(tree, _Step):
        yield tree
        for operand in tree.operands:
            yield from _steps(operand)


def shape_surcharge(source: Value) -> int:
    """The extra cost, in nodes, of reading the Shape of an intermediate value, which keeps that value from fusing.

    A Cast of an input costs no more than the input, because legalization adds one for types that a target lacks.
    """
    cast = source.made_by("Cast")
    return 3 if (cast.inputs[0] if cast else source).producer else 0


def _cost(tree: _Tree) -> int:
    steps = set(_steps(tree))
    reads = {step.operands[0] for step in steps if step.op == "Shape"}
    return len(steps) + sum(shape_surcharge(source) for source in reads if isinstance(source, Value))


def _build(rw: Rewriter, tree: _Tree) -> Value:
    if isinstance(tree, Value):
        return tree
    if isinstance(tree, _Numbers):
        return rw.ints(tree.content)
    inputs = [_build(rw, operand) for operand in tree.operands]
    mark = rw.graph.journal.mark()
    node = rw.node(tree.op, inputs, 1, dict(tree.attrs))
    if twin := rw.memo(Twins).find(node):
        rw.graph.journal.undo(mark)
    return (twin or node).output


class _InputsByDim(dict[Dim, Value]):
    """The first model input that has each symbol, so that a model with many inputs costs no more per call."""


def _inputs_with(rw: Rewriter, dims: Shape) -> list[Value]:
    first = rw.memo(_InputsByDim)
    if not first:
        # An input with a default need not be fed, and so need not have the size that its name says.
        inputs = [value for value in reversed(rw.model.graph.inputs) if value.default is None]
        first.update((dim, value) for value in inputs for dim in value.type.shape or ())
    atoms = (atom for dim in dims if isinstance(dim, Expr) for monomial in dim.terms for atom in monomial)
    leaves = sorted({leaf for atom in atoms for leaf in atom.leaves})
    return list(dict.fromkeys(first[dim] for dim in map(from_atom, leaves) if dim in first))


def materialize(rw: Rewriter, dims: Sequence[Dim], near: Sequence[Value] = (), *, scalar: bool = False) -> Value | None:
    """A 1-D int64 tensor of these dimensions (or a scalar of the only one); None if they cannot be computed.

    It reads the shapes of the model's inputs or of the `near` values, which must not depend on the value that the
    caller replaces, and shares the nodes that exist already.
    """
    dims = tuple(dims)
    if not scalar and all(isinstance(dim, int) for dim in dims):
        return rw.ints(dim for dim in dims if isinstance(dim, int))
    inputs, trees = _inputs_with(rw, dims), []
    for sources in (inputs, [*inputs, *near], [*near, *inputs]):
        with contextlib.suppress(_Unavailable):
            trees.append(_Planner(sources, rw.opset, scalar).vector(dims))
    return _build(rw, min(dict.fromkeys(trees), key=_cost)) if trees else None


def computed(rw: Rewriter, dims: Sequence[Dim], *near: Value, scalar: bool = False) -> Value:
    """`materialize`, for a rule that must be refused if the dimensions cannot be computed."""
    value = materialize(rw, dims, near, scalar=scalar)
    if value is None:
        raise NotConstant("the sizes that it needs cannot be computed there")
    return value


def _may_leave_open(source: Shape | None, shape: Shape, axis: int, is_nonempty: Callable[[Dim], object]) -> bool:
    """Whether a -1 can stand for one size of a Reshape's result.

    A -1 fails if another size is 0. Shape inference must also still be able to work out the size.
    """
    others = (*shape[:axis], *shape[axis + 1 :])
    if not all(map(is_nonempty, others)):
        return False
    if source is None:
        return True
    inferred = left_over(source, others)
    return inferred == shape[axis] or is_resolved(inferred)


def _constant_target(source: Shape | None, shape: Shape, is_nonempty: Callable[[Dim], object]) -> list[int] | None:
    """Numbers that make a Reshape give `shape`."""
    target = []
    for axis, dim in enumerate(shape):
        if isinstance(dim, int) and dim > 0:
            target.append(dim)
        else:
            target.append(0 if source is not None and source[axis : axis + 1] == (dim,) else -1)
    if -1 not in target:
        return target
    return target if target.count(-1) == 1 and _may_leave_open(source, shape, target.index(-1), is_nonempty) else None


def _extra_units(longer: Shape, shorter: Shape) -> list[int] | None:
    """The axes of size 1 whose removal makes one shape the other."""
    axes: list[int] = []
    for axis, dim in enumerate(longer):
        if shorter[axis - len(axes) :][:1] != (dim,):
            if dim != 1:
                return None
            axes.append(axis)
    return axes if len(axes) == len(longer) - len(shorter) else None


def _by_axes(rw: Rewriter, x: Value, shape: Shape) -> Value | None:
    """A Squeeze, Unsqueeze or Flatten, which name axes and so are right at every size."""
    source = x.type.shape
    if source is None:
        return None
    if axes := _extra_units(source, shape):
        return rw.op("Squeeze", x, axes=axes)
    if axes := _extra_units(shape, source):
        return rw.op("Unsqueeze", x, axes=axes)
    for axis in range(len(source) + 1) if len(shape) == 2 else ():
        if (product(source[:axis]), product(source[axis:])) == shape:
            return rw.op("Flatten", x, axis=axis)
    return None


def plain_reshape(rw: Rewriter, x: Value, shape: Shape) -> Value | None:
    """Like `reshape`, but None if the target would have to be computed at run time.

    A -1 next to a dynamic size is the last choice, since runtimes infer shapes poorly from it.
    """

    def by_constant(is_nonempty: Callable[[Dim], object]) -> Value | None:
        target = _constant_target(x.type.shape, shape, is_nonempty)
        return None if target is None else rw.op("Reshape", x, rw.ints(target))

    if x.type.shape == shape:
        return x
    return by_constant(lambda dim: less_equal(1, dim)) or _by_axes(rw, x, shape) or by_constant(rw.is_nonempty)


def _is_zero_with(copied: Dim, dim: Dim) -> bool:
    """Whether one size is 0 whenever another is."""
    return isinstance(dim, Expr) and any(
        divide_exactly(copied * factor, dim) is not None for factor in (1, math.gcd(*dim.terms.values()))
    )


def _invites_minus_one(rw: Rewriter, entries: Sequence[Dim], shape: Shape) -> bool:
    """Whether ONNX Runtime would replace a target's only computed size with -1, which fails if a copied size is 0."""
    symbolic = [entry for entry in entries if isinstance(entry, Expr)]
    copied = [dim for dim, entry in zip(shape, entries, strict=True) if entry == 0]
    return len(symbolic) == 1 and not all(map(rw.is_nonempty, copied))


def _computed_reshape(rw: Rewriter, x: Value, shape: Shape) -> Value | None:
    """A Reshape whose target is computed at run time.

    A 0 in a target copies the input's size on that axis, unless `allowzero` is set, which needs opset 14. Before
    that, a size that may be 0 can stand only where the size that it would copy is then 0 too. One other can be a -1.
    """
    source = x.type.shape or ()
    entries: list[Dim] = []
    misread: list[int] = []
    for axis, dim in enumerate(shape):
        copied = source[axis] if axis < len(source) else None
        entries.append(0 if copied == dim and isinstance(dim, Expr) else dim)
        if not (copied == dim or rw.is_nonempty(dim) or (copied is not None and _is_zero_with(copied, dim))):
            misread.append(axis)
    allow_zero = bool(misread) and rw.opset >= ALLOW_ZERO_OPSET
    if misread and not allow_zero:
        if not _may_leave_open(x.type.shape, shape, misread[0], rw.is_nonempty):
            return None
        entries[misread[0]] = -1
    elif allow_zero or _invites_minus_one(rw, entries, shape):
        entries = list(shape)
    target = materialize(rw, entries, [x])
    return target and rw.op("Reshape", x, target, allowzero=1 if allow_zero else None)


def reshape(rw: Rewriter, x: Value, shape: Sequence[Dim]) -> Value | None:
    """x with another shape, by one node (or none, if it has that shape); None if no node gives it at every size."""
    shape = tuple(shape)
    result = plain_reshape(rw, x, shape) or _computed_reshape(rw, x, shape)
    if result and result is not x:
        result.type = result.type._replace(shape=shape)
    return result
