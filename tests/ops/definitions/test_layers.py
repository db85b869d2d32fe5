"""The definitions of activations, normalizations and products, against ONNX Runtime's kernels."""

import itertools

import numpy as np
import onnx.reference
import pytest

from tests.ops.definitions.oracle import PRECISIONS, RNG, Dynamic, Weight, agrees, call, expanded, floats, refused

OPSETS = pytest.mark.parametrize("opset", [11, 13, 17, 21, 23])


def tokens(dtype=np.float32, batch=2):
    return Dynamic(floats(batch, 3, 8, dtype=dtype), "B", "S")


@OPSETS
@PRECISIONS
def test_gelus(opset, dtype, tolerance):
    x, bias, options = tokens(dtype), Weight(floats(8, dtype=dtype)), {"opset": opset, "tolerance": tolerance}
    agrees("com.microsoft.Gelu", x, **options)
    agrees("com.microsoft.BiasGelu", x, bias, **options)
    agrees("com.microsoft.FastGelu", x, **options)
    agrees("com.microsoft.FastGelu", x, bias, **options)
    agrees("com.microsoft.QuickGelu", x, **options)
    agrees("com.microsoft.QuickGelu", x, alpha=1.0, **options)


@OPSETS
@PRECISIONS
def test_skip_normalizations(opset, dtype, tolerance):
    x, skip, options = tokens(dtype), tokens(dtype), {"opset": opset, "tolerance": tolerance}
    gamma, beta, bias = (Weight(floats(8, dtype=dtype)) for _ in range(3))
    for op, extras in (("SkipLayerNormalization", [beta, bias]), ("SkipSimplifiedLayerNormalization", [bias])):
        agrees(f"com.microsoft.{op}", x, skip, gamma, **options)
        agrees(f"com.microsoft.{op}", x, skip, gamma, *extras, outputs="y _ _ sum", epsilon=0.1, **options)
    agrees("com.microsoft.SkipLayerNormalization", x, floats(3, 8, dtype=dtype), gamma, None, bias, **options)


@PRECISIONS
@pytest.mark.parametrize(
    ("op", "opset"), [("SimplifiedLayerNormalization", n) for n in (11, 18, 23)] + [("RMSNormalization", 23)]
)
def test_root_mean_square_normalizations(op, opset, dtype, tolerance):
    large = 300 * floats(2, 3, 8, dtype=dtype)  # whose squares fp16 cannot hold
    agrees(op, large, Weight(floats(8, dtype=dtype)), opset=opset, tolerance=tolerance)
    agrees(op, large, Weight(floats(3, 8, dtype=dtype)), axis=1, epsilon=0.1, opset=opset, tolerance=tolerance)


@OPSETS
def test_embedding_normalization(opset):
    ids, segments, mask = (Dynamic(RNG.integers(0, 3, (2, 4), np.int32), "B", "S") for _ in range(3))
    words, places, kinds = (Weight(floats(5, 8)) for _ in range(3))
    norm, op = (Weight(floats(8)), Weight(floats(8))), "com.microsoft.EmbedLayerNormalization"
    agrees(op, ids, segments, words, places, kinds, *norm, mask, outputs="y count sum", epsilon=0.1, opset=opset)
    agrees(op, ids, None, words, places, None, *norm, outputs="y count", opset=opset)
    positions = np.array([[4, 2, 0, 1]], np.int32)
    agrees(op, ids, None, words, places, None, *norm, mask, positions, outputs="y count", opset=opset)


@pytest.mark.parametrize("flags", list(itertools.product([0, 1], repeat=4)))
def test_fused_matmul(flags):
    attrs = dict(zip(("transA", "transB", "transBatchA", "transBatchB"), flags, strict=True))
    agrees("com.microsoft.FusedMatMul", floats(3, 3, 3, 3), floats(3, 3, 3, 3), alpha=0.5, opset=11, **attrs)


def test_fused_matmul_broadcasts_and_takes_vectors():
    agrees("com.microsoft.FusedMatMul", tokens(), Weight(floats(5, 8)), transB=1)
    agrees("com.microsoft.FusedMatMul", floats(8), floats(5, 8), transA=1, transB=1)
    agrees("com.microsoft.TransposeMatMul", floats(8, 3), floats(5, 8), transA=1, transB=1, alpha=2.0)


ACTIVATIONS = {"Relu": [], "Sigmoid": [], "Tanh": [], "LeakyRelu": [0.3], "HardSigmoid": [0.3, 0.4]}


@pytest.mark.parametrize(("activation", "parameters"), [*ACTIVATIONS.items(), ("Clip", [-0.5, 2.0]), (None, [])])
def test_fused_convolution(activation, parameters):
    x, w, b = Dynamic(floats(2, 4, 5, 5), "B"), Weight(floats(6, 2, 3, 3)), Weight(floats(6))
    attrs = {"group": 2, "activation": activation, "activation_params": parameters or None}
    agrees("com.microsoft.FusedConv", x, w, auto_pad="SAME_UPPER", strides=[2, 1], opset=11, **attrs)
    agrees("com.microsoft.FusedConv", x, w, b, floats(2, 6, 3, 3), dilations=[2, 2], pads=[1] * 4, **attrs)


@pytest.mark.parametrize(("activation", "parameters"), ACTIVATIONS.items())
def test_fused_gemm(activation, parameters):
    attrs = dict(zip(("activation_alpha", "activation_beta"), parameters, strict=False), activation=activation)
    agrees("com.microsoft.FusedGemm", floats(3, 8), floats(5, 8), floats(5), transB=1, alpha=0.5, beta=2.0, **attrs)


def test_an_unknown_activation_is_refused():
    refused("no output 0", "com.microsoft.FusedGemm", floats(3, 8), floats(8, 5), activation="ScaledTanh")


def test_an_fp16_product_shrinks_before_it_can_overflow():
    x = np.full((2, 64), 100, np.float16)
    model, feed = call("com.microsoft.FusedMatMul", x, x, transB=1, alpha=1 / 64)
    (y,) = onnx.reference.ReferenceEvaluator(expanded(model)).run(None, feed)
    np.testing.assert_allclose(y, 10000, rtol=1e-3)
