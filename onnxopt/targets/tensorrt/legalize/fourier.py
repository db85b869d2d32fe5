"""Fourier transforms of fixed length, as matrix products. A complex number is a last axis of two real ones."""

from __future__ import annotations

import numpy as np
from onnx import helper

from onnxopt.graph import Node, Value
from onnxopt.ops import integers
from onnxopt.ops.parameters import normalized, numbers
from onnxopt.passes.rules import Refusal, Rewrite, Rewriter
from onnxopt.targets.tensorrt.legalize.rules import legalizer
from onnxopt.targets.tensorrt.legalize.tensors import reshape_or_refuse, scalar_length

MAX_LENGTH = 4096
"""The engine holds the matrix, which for complex numbers has 256 MiB at this length."""
_AXIS_AS_INPUT_OPSET = 20


def _axis(node: Node, opset: int) -> int:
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


def _matrix(rw: Rewriter, rotations: Value, rows: int, columns: int) -> Value:
    """[j and part, k and part]: rotation j k. It is left to be folded, so that a large one stays out of the file."""
    (length,) = numbers(rotations.shape[:1])
    j, k = np.arange(rows, dtype=np.int32), np.arange(columns, dtype=np.int32)
    products = rw.op("Mul", rw.constant(j[:, None]), rw.constant(k))
    entries = rw.op("Gather", rotations, rw.op("Mod", products, rw.constant(np.array(length, np.int32))))
    return rw.op("Flatten", rw.op("Transpose", entries, perm=[0, 2, 1, 3]), axis=2)


def _transformed(rw: Rewriter, x: Value, axis: int, length: int, *, is_inverse: bool, is_onesided: bool) -> Rewrite:
    given, parts = numbers([x.shape[axis], x.shape[-1]])
    is_to_real = is_inverse and is_onesided
    if not given or not 0 < length <= MAX_LENGTH:
        return Refusal("it is empty, or too long for a matrix")
    half = length // 2 + 1
    rows = min(given, half if is_to_real else length)
    columns = half if is_onesided and not is_inverse else length
    result_parts = 1 if is_to_real else 2

    dtype = helper.tensor_dtype_to_np_dtype(x.dtype)
    rotations = _rotations(length, is_inverse)[:, :parts, :result_parts]
    matrix = _matrix(rw, rw.constant(rotations.astype(dtype)), rows, columns)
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
    x, axis = node.inputs[0], _axis(node, rw.opset)
    is_inverse, is_onesided = bool(node.attrs.get("inverse")), bool(node.attrs.get("onesided"))
    (given,) = numbers([x.shape[axis]])
    implied = 2 * (given - 1) if is_inverse and is_onesided else given
    (length,) = integers(node.inputs[1]) if node.input(1) else (implied,)
    return _transformed(rw, x, axis, length, is_inverse=is_inverse, is_onesided=is_onesided)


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
    return _transformed(rw, frames, 2, length, is_inverse=False, is_onesided=bool(node.attrs.get("onesided", 1)))
