"""NumPy kernels for folding the common operators, so that most models need no runtime for it.

A kernel takes a typed node and its inputs' elements. The caller gives each result its shape and element type.
Kernels that only move elements also work on arrays of symbolic dimensions.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from onnx.helper import tensor_dtype_to_np_dtype

from onnxopt.graph import Array, Node, NotConstant
from onnxopt.ops.parameters import axis_of, integers, numbers, permutation, reduced_axes, split_sizes
from onnxopt.ops.slices import slice_ranges

Kernel: TypeAlias = Callable[[Node, Sequence[Array]], Array | list[Array]]


def ufunc(function: Callable[..., Any]) -> Kernel:
    """The function of one input, or folded over several from the left."""
    return lambda node, arrays: function(arrays[0]) if len(arrays) == 1 else functools.reduce(function, arrays)


def _accumulator(array: Array) -> Array:
    """fp16 as fp32, in which runtimes accumulate. Rounded at each step, a sum of ones would stall at 2048."""
    return array.astype(np.float32) if array.dtype == np.float16 else array


def variadic(function: Callable[..., Any]) -> Kernel:
    return lambda node, arrays: functools.reduce(function, map(_accumulator, arrays))


def reducer(function: Callable[..., Any]) -> Kernel:
    return lambda node, arrays: function(_accumulator(arrays[0]), axis=reduced_axes(node))


def first(node: Node, arrays: Sequence[Array]) -> Array:
    return arrays[0]


def transpose(node: Node, arrays: Sequence[Array]) -> Array:
    return arrays[0].transpose(permutation(node))


def concat(node: Node, arrays: Sequence[Array]) -> Array:
    return np.concatenate([array for array in arrays if array.size] or arrays[:1], axis_of(node))


def split(node: Node, arrays: Sequence[Array]) -> list[Array]:
    return np.split(arrays[0], np.cumsum(numbers(split_sizes(node)))[:-1], axis_of(node))


def slice_of(node: Node, arrays: Sequence[Array]) -> Array:
    index = [slice(None)] * arrays[0].ndim
    for axis, selected in slice_ranges(node).items():
        start, length, step = numbers(selected)
        stop = start + length * step
        index[axis] = slice(start, stop if stop >= 0 else None, step) if length else slice(0)
    return arrays[0][tuple(index)]


def gather(node: Node, arrays: Sequence[Array]) -> Array:
    indices = np.array(integers(node.inputs[1]), np.int64) if arrays[1].dtype == object else arrays[1]
    return np.take(arrays[0], indices.reshape(-1), axis_of(node))


def expand(node: Node, arrays: Sequence[Array]) -> Array:
    return np.broadcast_to(arrays[0], np.broadcast_shapes(arrays[0].shape, integers(node.inputs[1])))


def tile(node: Node, arrays: Sequence[Array]) -> Array:
    return np.tile(arrays[0], integers(node.inputs[1]))


def constant_of_shape(node: Node, arrays: Sequence[Array]) -> Array:
    fill = node.attrs["value"].array().reshape(()) if "value" in node.attrs else np.float32(0)
    return np.broadcast_to(fill, integers(node.inputs[0]))


def range_of(node: Node, arrays: Sequence[Array]) -> Array:
    """Each element is the one before plus the step, rounding and all."""
    (count,) = numbers(node.output.shape)
    steps = np.full(count, _accumulator(arrays[2]).reshape(()))
    steps[:1] = arrays[0].reshape(())
    return np.cumsum(steps, dtype=steps.dtype)


def where(node: Node, arrays: Sequence[Array]) -> Array:
    return np.where(*arrays)


def cast(node: Node, arrays: Sequence[Array]) -> Array:
    x, dtype = arrays[0], tensor_dtype_to_np_dtype(node.output.dtype)
    if x.dtype.kind == "f" and dtype.kind in "iu":
        limits = np.iinfo(dtype)
        if not np.all((x >= float(limits.min)) & (x.astype(np.float64) < limits.max + 1.0)):
            raise NotConstant("the result of this Cast is up to the runtime")
    return x.astype(dtype)


def _require_divisible(a: Array, b: Array) -> None:
    overflows = a.dtype.kind == "i" and np.any((b == -1) & (a == np.iinfo(a.dtype).min))
    if a.dtype.kind != "f" and (overflows or not b.all()):
        raise ZeroDivisionError


def divide(node: Node, arrays: Sequence[Array]) -> Array:
    """Integers round towards zero."""
    a, b = arrays
    _require_divisible(a, b)
    quotient: Array = a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b
    return quotient


def modulo(node: Node, arrays: Sequence[Array]) -> Array:
    a, b = arrays
    _require_divisible(a, b)
    remainder: Array = np.fmod(a, b) if node.attrs.get("fmod") else np.mod(a, b)
    return remainder


def power(node: Node, arrays: Sequence[Array]) -> Array:
    if arrays[0].dtype.kind != "f":
        raise NotConstant("integer powers round as the runtime likes")
    result: Array = np.power(arrays[0].astype(np.float64), arrays[1])
    return result


def trilu(node: Node, arrays: Sequence[Array]) -> Array:
    (diagonal,) = integers(node.inputs[1]) if node.input(1) else (0,)
    reach = sum(arrays[0].shape[-2:])
    return (np.triu if node.attrs.get("upper", 1) else np.tril)(arrays[0], min(max(diagonal, -reach), reach))
