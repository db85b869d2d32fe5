"""Integer and boolean operators on symbolic elements, where None stands for an unknown one."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from onnx import TensorProto

from onnxopt import symbolic
from onnxopt.graph import Array, Node
from onnxopt.ops.kernels import Kernel
from onnxopt.ops.parameters import integers, reduced_axes
from onnxopt.symbolic import Dim, floor_divide, less_equal


def _strict(function: Callable[..., Dim | None], arity: int) -> Any:
    """A ufunc whose result is unknown wherever an operand is."""
    return np.frompyfunc(lambda *operands: None if None in operands else function(*operands), arity, 1)


def unary(function: Callable[[Dim], Dim | None]) -> Kernel:
    lifted = _strict(function, 1)
    return lambda node, arrays: lifted(arrays[0])


def binary(function: Callable[[Dim, Dim], Dim | None]) -> Kernel:
    lifted = _strict(function, 2)
    return lambda node, arrays: functools.reduce(lifted, arrays)


def reducer(function: Callable[[Dim, Dim], Dim | None]) -> Kernel:
    lifted = _strict(function, 2)

    def reduce(node: Node, arrays: Sequence[Array]) -> Array:
        array = arrays[0]
        for axis in reduced_axes(node):
            array = lifted.reduce(array, axis, keepdims=True)
        return array

    return reduce


def _logical(dominant: int) -> Kernel:
    lifted = np.frompyfunc(lambda a, b: dominant if dominant in (a, b) else None if None in (a, b) else a, 2, 1)
    return lambda node, arrays: lifted(*arrays)


def _quotient(a: Dim, b: Dim) -> Dim | None:
    """Div rounds towards zero."""
    if b == 0:
        return None
    if isinstance(b, int) and b < 0:
        a, b = -a, -b
    if (exact := symbolic.divide_exactly(a, b)) is not None or not less_equal(0, b):
        return exact
    if less_equal(0, a):
        return floor_divide(a, b)
    return floor_divide(symbolic.maximum(a, 0), b) - floor_divide(symbolic.maximum(-a, 0), b)


def _remainder(quotient: Callable[[Dim, Dim], Dim | None]) -> Kernel:
    return binary(lambda a, b: None if b == 0 or (q := quotient(a, b)) is None else a - q * b)


def modulo(node: Node, arrays: Sequence[Array]) -> Array | list[Array]:
    return _remainder(_quotient if node.attrs.get("fmod") else floor_divide)(node, arrays)


def cast(node: Node, arrays: Sequence[Array]) -> Array | list[Array]:
    is_test = node.attrs.get("to", node.input(1).dtype) == TensorProto.BOOL
    return _is_nonzero(node, arrays) if is_test else arrays[0]


def where(node: Node, arrays: Sequence[Array]) -> Array:
    chosen: Array = _choose(*arrays)
    return chosen


def range_of(node: Node, arrays: Sequence[Array]) -> Array:
    start, limit, step = (integers(value)[0] for value in node.inputs)
    return np.array(range(start, limit, step), object)


_choose = np.frompyfunc(lambda test, a, b: a if test == 1 or a == b else b if test == 0 else None, 3, 1)
_is_nonzero = unary(lambda a: None if (zero := symbolic.equal(a, 0)) is None else not zero)

add, subtract, multiply, divide = map(binary, (operator.add, operator.sub, operator.mul, _quotient))
minimum, maximum, equal = binary(symbolic.minimum), binary(symbolic.maximum), binary(symbolic.equal)
at_most, at_least = binary(less_equal), binary(lambda a, b: less_equal(b, a))
less, greater = binary(lambda a, b: less_equal(a + 1, b)), binary(lambda a, b: less_equal(b + 1, a))
negative, absolute = unary(operator.neg), unary(lambda a: symbolic.maximum(a, -a))
rectify, logical_not = unary(lambda a: symbolic.maximum(a, 0)), unary(lambda a: 1 - a)
logical_and, logical_or, logical_xor = _logical(0), _logical(1), binary(operator.ne)
total, product = reducer(operator.add), reducer(operator.mul)
least, greatest = reducer(symbolic.minimum), reducer(symbolic.maximum)
