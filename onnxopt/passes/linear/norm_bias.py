"""Removes the biases of projections of a LayerNorm.

A normalized row has mean 0. So adding a constant to all of it, and a matching offset to each column of the weights,
adds any bias to the product.
"""

from __future__ import annotations

import itertools
from dataclasses import replace

import numpy as np

from onnxopt.analysis.attention import feeds_attention
from onnxopt.analysis.numerics import peak
from onnxopt.analysis.patterns import keeps_rows
from onnxopt.graph import Array, Node, Tensor, Value
from onnxopt.ops.crossing import SHUFFLE_OPS
from onnxopt.ops.normalization import NORMALIZATIONS, Normalization
from onnxopt.passes.projection import Projection
from onnxopt.passes.rules import Refusal, Rewrite, Rewriter, regrouping, rule
from onnxopt.passes.shuffles.chains import replayed

_MEAN = 0.25  # small enough to cost z no precision, and large enough not to magnify the rounding of its sum
_SCALE = 2  # exact; a scale of 1 would be cleaned away, and ONNX Runtime needs it to see a decomposed LayerNorm
_LONGEST_PATH, _MOST_READERS = 6, 8


@rule("MatMul", "Gemm", enables=("affine",))
@regrouping
def biases_into_weights(node: Node, rw: Rewriter) -> Rewrite:
    """(z γ + β) @ W + b -> (z + m) @ W', for z = norm(x) and all the projections of it.

    W' is γ W with each column's mean set to (β @ W + b) / (m D). Other readers get z γ + β back from z + m.
    """
    x, path = node.inputs[0], list[Node]()
    readers = dict.fromkeys(reader for reader, _ in itertools.islice(x.uses, _MOST_READERS))
    projections = [p for p in map(Projection.of, readers) if p and not p.is_conv]
    if not projections or projections[0].node is not node:
        return Refusal("it is not the first projection of its input")
    while len(path) < _LONGEST_PATH and (step := x.made_by("Gather", *SHUFFLE_OPS)) and keeps_rows(step):
        path.insert(0, step)
        x = step.inputs[0]
    source = x.made_by(*NORMALIZATIONS)
    norm = Normalization.of(source) if source else None
    if not source or not norm or not norm.centered or norm.axes != (x.rank - 1,) or source.graph is not node.graph:
        return Refusal("it reads no LayerNorm over its channels")
    if not any(p.bias and feeds_attention(p.output) for p in projections):
        return Refusal("no projection of its input has a bias before attention")
    width, (scale, shift) = projections[0].channels, (source.input(slot) for slot in (1, 2))
    if any(value and not (value.const and value.shape == (width,)) for value in (scale, shift)):
        return Refusal("the LayerNorm's parameters are not constant vectors")
    dtype = projections[0].weight.numpy_dtype
    gamma, beta = (v.const.array() if v.const else np.full(width, n, dtype) for v, n in ((scale, 1), (shift, 0)))

    def absorbed(weight: Array, bias: Array) -> Array:
        scaled = weight * gamma.reshape(-1, 1)
        offset = bias.reshape(-1, 1, 1) / np.float64(_MEAN * width) - scaled.mean(1, np.float64, keepdims=True)
        return (scaled + offset.astype(weight.dtype)) / _SCALE  # type: ignore[no-any-return]

    new_gamma, new_beta = (rw.constant(np.full(width, number, dtype)) for number in (_SCALE, _SCALE * _MEAN))
    lifted = norm.build(rw, source.inputs[0], new_gamma, new_beta)
    rows = replayed(rw, path, lifted)
    replacements: dict[Value, Value] = {}
    for projection in projections:
        bias = projection.after(None, Tensor.of(beta)).bias
        assert bias is not None
        folded = projection.recomputed(absorbed, bias, gain=peak(gamma))
        replacements[projection.output] = replace(folded, bias=None).build(rw, rows)
    rescaled = rw.op("Mul", lifted, rw.constant(gamma / _SCALE))
    return replacements | {x: rw.op("Add", rescaled, rw.constant(beta - gamma * dtype.type(_MEAN)))}
