"""Shape functions of the operators that only regroup or reorder axes."""

from __future__ import annotations

import math
from collections.abc import Sequence

from onnxopt.graph import Node, NotConstant, Type
from onnxopt.ops.parameters import elements, listed, normalized, permutation, require
from onnxopt.symbolic import (
    Dim,
    Shape,
    divide_exactly,
    equal,
    floor_divide,
    is_resolved,
    less_equal,
    minimum,
    product,
    substitute,
    unknown,
)
from onnxopt.symbolic.polynomial import from_atom, terms_of


def _without_content(dim: Dim) -> tuple[int, Dim]:
    """A dimension as its numeric factor and the rest."""
    content = math.gcd(*terms_of(dim).values()) or 1
    return content, floor_divide(dim, content)


def left_over(shape: Shape, others: Sequence[Dim]) -> Dim:
    """The size that completes `others` to as many elements as `shape` has."""
    factors, divisor = list(shape), []
    for dim in others:
        if dim in factors and dim != 0:
            factors.remove(dim)
        else:
            divisor.append(dim)
    size, rest = product(factors), []
    for content, varying in map(_without_content, divisor):
        quotient = divide_exactly(size, varying)
        size = size if quotient is None else quotient
        rest.append(content * varying if quotient is None else content)
    return unknown() if 0 in rest else floor_divide(size, product(rest))


def _means_itself(dim: Dim, shape: Shape | None) -> bool:
    """Whether a computed size in a Reshape's target can be 0 or -1, which are special, only if some tensor is empty."""
    if less_equal(1, substitute(dim, lambda leaf: from_atom(leaf) + 1)):
        return True
    if shape is None or 0 in shape:
        return False
    for size in shape:  # sizes are not negative, even where the algebra cannot see it
        if not isinstance(size, int) and (rest := divide_exactly(dim, _without_content(size)[1])) is not None:
            dim = rest
    return bool(less_equal(0, dim)) and divide_exactly(product(shape), _without_content(dim)[1]) is not None


def reshape_type(node: Node) -> Type:
    x, target, allow_zero = node.inputs[0], elements(node.inputs[1]), node.attrs.get("allowzero")
    shape = x.type.shape
    dims: list[Dim | None] = []
    for axis, dim in enumerate(target):
        if dim == 0 and not allow_zero:
            require(shape is None or axis < len(shape), "a 0 copies an axis that the input lacks")
            dims.append(unknown() if shape is None else shape[axis])
        elif isinstance(dim, int) or dim is None:
            dims.append(None if dim is None or dim < 0 else dim)
        else:
            copies = not allow_zero and (shape is None or axis < len(shape))
            is_exact = less_equal(1 if copies else 0, dim) or (shape or ())[axis : axis + 1] == (dim,)
            # A size that depends on data is often 0, and beside a -1 the Reshape then succeeds with another meaning.
            is_trusted = is_resolved(dim) or -1 not in target
            dims.append(dim if is_exact or (is_trusted and _means_itself(dim, shape)) else None)
    known = [dim for dim in dims if dim is not None]
    if shape is not None and len(known) == len(dims):
        require(equal(product(shape), product(known)) is not False, "the number of elements differs")
    elif shape is not None and len(known) == len(dims) - 1:
        # A -1 fails beside a zero, but any other size is then free.
        gap = dims.index(None)
        if target[gap] is not None or all(less_equal(1, dim) for dim in known):
            dims[gap] = left_over(shape, known)
    elif shape is not None:
        for axis, dim in enumerate(target):
            if dims[axis] is None and dim is not None and less_equal(0, dim):
                dims[axis] = dim + shape[axis] * (1 - minimum(dim, 1))
        if dims.count(None) == 1 and -1 in target:
            dims[dims.index(None)] = left_over(shape, [dim for dim in dims if dim is not None])
    return Type(x.dtype, tuple(unknown() if dim is None else dim for dim in dims))


def flatten_type(node: Node) -> Type:
    x, axis = node.inputs[0], node.attrs.get("axis", 1)
    require(-x.rank <= axis <= x.rank, "the axis is out of range")
    return Type(x.dtype, (product(x.shape[:axis]), product(x.shape[axis:])))


def squeeze_type(node: Node) -> Type:
    x = node.inputs[0]
    try:
        given = listed(node, "axes", 1)
        axes = normalized(given or (), len(x.type.shape)) if x.type.shape is not None else None
    except NotConstant:
        given = axes = None
    if axes is None or given == ():  # runtimes disagree on an empty list
        return Type(x.dtype)
    if given is None:
        units = [equal(dim, 1) for dim in x.shape]
        if None in units:
            return Type(x.dtype)
        axes = tuple(axis for axis, unit in enumerate(units) if unit)
    require(all(equal(x.shape[axis], 1) is not False for axis in axes), "a squeezed axis is not 1")
    return Type(x.dtype, tuple(dim for axis, dim in enumerate(x.shape) if axis not in axes))


def unsqueeze_type(node: Node) -> Type:
    x, given = node.inputs[0], listed(node, "axes", 1) or ()
    rank = x.rank + len(given)
    if None in given:
        return Type(x.dtype, tuple(unknown() for _ in range(rank)))
    axes, dims = set(normalized(given, rank)), iter(x.shape)
    require(len(axes) == len(given), "an axis is repeated")
    return Type(x.dtype, tuple(1 if axis in axes else next(dims) for axis in range(rank)))


def transpose_type(node: Node) -> Type:
    x, perm = node.inputs[0], permutation(node)
    if x.type.shape is None:
        return Type(x.dtype, tuple(unknown() for _ in perm))
    require(len(perm) == x.rank, "perm does not match the input's rank")
    return Type(x.dtype, tuple(x.shape[axis] for axis in perm))
