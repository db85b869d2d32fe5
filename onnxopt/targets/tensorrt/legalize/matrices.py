"""Linear operators that TensorRT lacks, as products with a matrix along each axis of fixed size.

The matrix of an axis is found by running the operator on an identity, so it has whatever the runtime does at the
borders. Only its nonzero entries, the *taps* of each row, are stored and multiplied. The file then stays small, and a
NaN or an infinity reaches the same results as before.

A Fourier transform has a dense matrix instead. Its complex numbers are a last axis of two real ones.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnxopt.graph import Array, Node, NotConstant, Value, numpy_dtype
from onnxopt.graph.types import FLOATS
from onnxopt.ops import conv_geometry, elements, integers
from onnxopt.ops.parameters import normalized, numbers
from onnxopt.passes.rules import Refusal, Rewrite, Rewriter
from onnxopt.symbolic import floor_divide
from onnxopt.targets.tensorrt.legalize.rules import legalizer
from onnxopt.targets.tensorrt.legalize.tensors import reshape_or_refuse, scalar_length

MAX_LENGTH = 8192
"""The longest axis. The identity that finds its matrix has the square of this many elements."""
_WHOLE = (0.0, 1.0)
MAX_DFT_LENGTH = 4096
"""The engine holds the whole matrix, which for complex numbers has 256 MiB at this length."""
_AXIS_AS_INPUT_OPSET = 20


def _matrix(rw: Rewriter, op: str, basis: Array, parameters: Sequence[Array | None], attrs: Mapping[str, Any]) -> Array:
    """An operator's matrix, with a row for each element of its result. `basis` is a batch of unit vectors."""
    given = {f"in{slot}": array for slot, array in enumerate([basis, *parameters]) if array is not None}
    names = [f"in{slot}" if f"in{slot}" in given else "" for slot in range(1 + len(parameters))]
    node = helper.make_node(op, names, ["out"], **attrs)
    constants = [numpy_helper.from_array(array, name) for name, array in given.items()]
    graph = helper.make_graph([node], "probe", [], [onnx.ValueInfoProto(name="out")], constants)
    ir_version = max(rw.model.shell.ir_version, 4)
    results = rw.evaluate(
        helper.make_model(graph, ir_version=ir_version, opset_imports=[helper.make_opsetid("", rw.opset)])
    )
    if not results or not results[0].size:
        raise NotConstant("the runtime gives the operator no matrix")
    return results[0].reshape(len(basis), -1).T


def _identity(*shape: int) -> Array:
    """A batch of all the unit vectors of a shape."""
    if not 0 < (size := math.prod(shape)) <= MAX_LENGTH:
        raise NotConstant("an axis is empty, or too long for a matrix")
    return np.eye(size, dtype=np.float32).reshape(size, *shape)


def _taps(matrix: Array) -> tuple[Array, Array]:
    """The columns and the weights of each row's nonzero entries.

    A row with fewer than the most repeats its first, and shares out its weight, since 0 × inf would be NaN.
    """
    counts = np.count_nonzero(matrix, axis=1)[:, None]
    width = max(int(counts.max()), 1)
    columns = np.argsort(matrix == 0, axis=1, kind="stable")[:, :width]
    columns = np.where(np.arange(width) < counts, columns, columns[:, :1])
    repeats = np.where(columns == columns[:, :1], width - np.maximum(counts, 1) + 1, 1)
    return columns.astype(np.int32), np.take_along_axis(matrix, columns, axis=1) / repeats


def _multiplied(rw: Rewriter, x: Value, axis: int, matrix: Array, fill: float = 0) -> Value:
    """The matrix times x along an axis. A row of zeros gives `fill`."""
    columns, weights = _taps(matrix)
    dtype, trailing = numpy_dtype(x.dtype), (1,) * (x.rank - axis - 1)
    if columns.shape[1] == 1 and np.isin(weights, (0, 1)).all():
        y = rw.op("Gather", x, rw.constant(columns[:, 0]), axis=axis)
    elif x.dtype in FLOATS:
        factors = rw.constant(weights.astype(dtype).reshape(*weights.shape, *trailing))
        terms = rw.op("Mul", rw.op("Gather", x, rw.constant(columns), axis=axis), factors)
        y = rw.op("ReduceSum", terms, axes=[axis + 1], keepdims=0)
    else:
        raise NotConstant("the runtime rounds weighted integers in its own way")
    if (is_reached := weights.any(axis=1)).all():
        return y
    return rw.op("Where", rw.constant(is_reached.reshape(-1, *trailing)), y, rw.scalar(fill, x.dtype))


class _AxisResize(NamedTuple):
    """What a Resize does to one axis. It has either a scale or a size."""

    scale: float | None
    size: int | None
    region: tuple[float, float]


def _floats(value: Value) -> list[float]:
    if not value.const:
        raise NotConstant("Resize gets its scales or its region at run time")
    return [float(number) for number in value.const.array()]


def _common_scale(policy: str, lengths: Sequence[int], sizes: Sequence[int]) -> float:
    """The one scale that keeps the aspect ratio, provided that as a scale it gives the same sizes."""
    ratios = np.array(sizes, np.float32) / np.array(lengths, np.float32)
    scale = ratios.min() if policy == "not_larger" else ratios.max()
    if (scale * np.array(lengths, np.float32) % 1 >= 0.5).any():
        raise NotConstant("the kept aspect ratio rounds a size up")
    return float(scale)


def _resized_axes(node: Node) -> dict[int, _AxisResize]:
    """The axes that a Resize changes."""
    x, attrs, sizes = node.inputs[0], node.attrs, node.input(3)
    axes = normalized(attrs.get("axes") or range(x.rank), x.rank)
    regions = [_WHOLE] * len(axes)
    if attrs.get("coordinate_transformation_mode") == "tf_crop_and_resize":
        bounds = _floats(node.input(1))
        regions = list(zip(bounds[: len(axes)], bounds[len(axes) :], strict=True))
    if not sizes or sizes.shape == (0,):
        scales = _floats(node.input(2))
    elif (policy := attrs.get("keep_aspect_ratio_policy", "stretch")) != "stretch":
        scales = [_common_scale(policy, numbers(x.shape[axis] for axis in axes), integers(sizes))] * len(axes)
    else:
        return {
            axis: _AxisResize(None, numbers([size])[0], region)
            for axis, size, region in zip(axes, elements(sizes), regions, strict=True)
            if (size, region) != (x.shape[axis], _WHOLE)
        }
    return {
        axis: _AxisResize(scale, None, region)
        for axis, scale, region in zip(axes, scales, regions, strict=True)
        if (scale, region) != (1, _WHOLE)
    }


def _resize_matrix(rw: Rewriter, node: Node, length: int, change: _AxisResize) -> Array:
    dropped = ("axes", "extrapolation_value", "keep_aspect_ratio_policy")
    attrs = {name: value for name, value in node.attrs.items() if name not in dropped}
    region = np.array([0, 0, 0, change.region[0], 1, 1, 1, change.region[1]], np.float32)
    scales = np.array([] if change.scale is None else [1, 1, 1, change.scale], np.float32)
    sizes = None if change.size is None else np.array([length, 1, 1, change.size])
    matrix = _matrix(rw, "Resize", _identity(1, 1, length), [region, scales, sizes], attrs)
    if len(matrix) == length:
        raise NotConstant("the runtime may or may not resample an axis that keeps its length")
    return matrix


@legalizer("Resize")
def resize_by_matrices(node: Node, rw: Rewriter) -> Rewrite:
    """Resize(x) -> A x along each axis that it changes, when those are of fixed size and TensorRT lacks its mode."""
    y = node.inputs[0]
    for axis, change in _resized_axes(node).items():
        (length,) = numbers([y.shape[axis]])
        matrix = _resize_matrix(rw, node, length, change)
        y = _multiplied(rw, y, axis, matrix, node.attrs.get("extrapolation_value", 0))
    return y


def _window_along(node: Node, axis: int, count: int) -> dict[str, Any]:
    """The attributes of a window over `count` axes, for one of them alone."""
    return {name: value[axis::count] if isinstance(value, tuple) else value for name, value in node.attrs.items()}


@legalizer("AveragePool")
def average_by_matrices(node: Node, rw: Rewriter) -> Rewrite:
    """AveragePool(x) -> A x along each axis of the window, when it is dilated and those are of fixed size."""
    if conv_geometry(node).pads is None:
        return Refusal("runtimes disagree on its automatic padding")
    y = node.inputs[0]
    lengths = numbers(y.shape[2:])
    for axis, length in enumerate(lengths):
        matrix = _matrix(rw, node.op, _identity(1, length), [], _window_along(node, axis, len(lengths)))
        y = _multiplied(rw, y, 2 + axis, matrix)
    return y


@legalizer("Col2Im")
def fold_by_matrices(node: Node, rw: Rewriter) -> Rewrite:
    """Col2Im(x) -> A x along each axis of the image, over its pairs of a place in the block and a block."""
    x, image, block = node.inputs[0], integers(node.inputs[1]), integers(node.inputs[2])
    count = len(image)
    windows = [_window_along(node, axis, count) for axis in range(count)]
    steps = [_blocks_along(*along) for along in zip(image, block, windows, strict=True)]
    leading = (x.shape[0], floor_divide(x.shape[1], math.prod(block)))
    order = [0, 1, *(2 + axis + half for axis in range(count) for half in (0, count))]
    split = rw.op("Transpose", reshape_or_refuse(rw, x, (*leading, *block, *steps)), perm=order)
    y = reshape_or_refuse(rw, split, (*leading, *np.multiply(block, steps).tolist()))
    for axis, window in enumerate(windows):
        parameters = [np.array([image[axis]]), np.array([block[axis]])]
        y = _multiplied(rw, y, 2 + axis, _matrix(rw, node.op, _identity(block[axis], steps[axis]), parameters, window))
    return y


def _blocks_along(length: int, block: int, window: Mapping[str, tuple[int, ...]]) -> int:
    (dilation,), (stride,) = window.get("dilations", (1,)), window.get("strides", (1,))
    return (length + sum(window.get("pads", ())) - dilation * (block - 1) - 1) // stride + 1


def _dft_axis(node: Node, opset: int) -> int:
    if opset < _AXIS_AS_INPUT_OPSET:
        axis = node.attrs.get("axis", 1)
    else:
        (axis,) = integers(node.inputs[2]) if node.input(2) else (-2,)
    return normalized([axis], node.inputs[0].rank)[0]


def _rotations(length: int, is_inverse: bool) -> np.ndarray:
    """[k, part of the operand, part of the result]: the k-th root of unity, as it acts on a complex number."""
    angles = 2 * np.pi * np.arange(length) / length * (1 if is_inverse else -1)
    cos, sin = np.cos(angles), np.sin(angles)
    rotations = np.array([[cos, sin], [-sin, cos]]).transpose(2, 0, 1)
    return rotations / length if is_inverse else rotations


def _dft_matrix(rw: Rewriter, rotations: Value, rows: int, columns: int) -> Value:
    """[j and part, k and part]: rotation j k. It is left to be folded, so that a large one stays out of the file."""
    (length,) = numbers(rotations.shape[:1])
    j, k = np.arange(rows, dtype=np.int32), np.arange(columns, dtype=np.int32)
    products = rw.op("Mul", rw.constant(j[:, None]), rw.constant(k))
    entries = rw.op("Gather", rotations, rw.op("Mod", products, rw.constant(np.array(length, np.int32))))
    return rw.op("Flatten", rw.op("Transpose", entries, perm=[0, 2, 1, 3]), axis=2)


def _dft(rw: Rewriter, x: Value, axis: int, length: int, *, is_inverse: bool, is_onesided: bool) -> Rewrite:
    given, parts = numbers([x.shape[axis], x.shape[-1]])
    is_to_real = is_inverse and is_onesided
    if not given or not 0 < length <= MAX_DFT_LENGTH:
        return Refusal("it is empty, or too long for a matrix")
    half = length // 2 + 1
    rows = min(given, half if is_to_real else length)
    columns = half if is_onesided and not is_inverse else length
    result_parts = 1 if is_to_real else 2

    dtype = numpy_dtype(x.dtype)
    rotations = _rotations(length, is_inverse)[:, :parts, :result_parts]
    matrix = _dft_matrix(rw, rw.constant(rotations.astype(dtype)), rows, columns)
    if is_to_real:  # a frequency stands for its mirror image too, unless it is its own
        counts = np.where(2 * np.arange(rows) % length, 2, 1)
        matrix = rw.op("Mul", matrix, rw.constant(np.repeat(counts, parts)[:, None].astype(dtype)))

    order = [*(other for other in range(x.rank - 1) if other != axis), axis, x.rank - 1]
    signal = rw.op("Transpose", rw.op("Slice", x, starts=[0], ends=[rows], axes=[axis]), perm=order)
    batch = signal.shape[:-2]
    flat = reshape_or_refuse(rw, signal, (*batch, rows * parts))
    spectrum = reshape_or_refuse(rw, rw.op("MatMul", flat, matrix), (*batch, columns, result_parts))
    return rw.op("Transpose", spectrum, perm=np.argsort(order).tolist())


@legalizer("DFT")
def transform_by_matrix(node: Node, rw: Rewriter) -> Rewrite:
    """DFT(x) -> x @ F, where F[j, k] = exp(∓2πi j k / n), when the axis and n are fixed."""
    x, axis = node.inputs[0], _dft_axis(node, rw.opset)
    is_inverse, is_onesided = bool(node.attrs.get("inverse")), bool(node.attrs.get("onesided"))
    (given,) = numbers([x.shape[axis]])
    implied = 2 * (given - 1) if is_inverse and is_onesided else given
    (length,) = integers(node.inputs[1]) if node.input(1) else (implied,)
    return _dft(rw, x, axis, length, is_inverse=is_inverse, is_onesided=is_onesided)


@legalizer("STFT")
def transform_frames(node: Node, rw: Rewriter) -> Rewrite:
    """STFT(x) -> DFT(frames of x × window), when x is complex or the window is not constant."""
    signal, step, window = node.inputs[0], node.inputs[1], node.input(2)
    if signal.rank == 2:
        signal = rw.op("Unsqueeze", signal, axes=[2])
    (length,) = numbers(window.shape) if window else integers(node.inputs[3])
    limit = rw.op("Sub", scalar_length(rw, signal, 1), rw.ints(length - 1))
    starts = rw.op("Range", rw.ints(0), limit, rw.ints(*integers(step)))
    frames = rw.op("Gather", signal, rw.op("Add", rw.op("Unsqueeze", starts, axes=[1]), rw.ints(range(length))), axis=1)
    if window:
        frames = rw.op("Mul", frames, rw.op("Unsqueeze", window, axes=[1]))
    return _dft(rw, frames, 2, length, is_inverse=False, is_onesided=bool(node.attrs.get("onesided", 1)))
