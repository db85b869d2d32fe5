"""Feed-forward blocks in which a few neurons fire far higher than the rest."""

import numpy as np
import pytest

from onnxopt.precision.quantization.outliers import REASON
from tests.passes.programs import program
from tests.quantization.models import named, noise, normal, quantized, samples

ROWS = (48, 64)
PLAIN = "x[N,64]: h = Softplus(Add(MatMul(x, u), a)); Add(MatMul(h, d), B[64])"
GEMMS = "x[N,64]: h = Relu(Gemm(x, u, a)); Gemm<transB=1>(h, T10(d), B[64])"
GATED = "x[N,64]: g = Add(MatMul(x, u), a); h = Mul(Mul(g, Sigmoid(g)), MatMul(x, V[64,512])); MatMul(h, d)"


def block(text, gain=300):
    """Three neurons are on in few rows, and then as much higher than the others as the gain says."""
    is_outlier = np.isin(np.arange(512), [5, 200, 511])
    up = normal(64, 512) / 8 * np.where(is_outlier, gain, 1)
    weights = {"u": up, "a": np.where(is_outlier, -1.5 * gain, 0), "d": normal(512, 64, seed=1) / 20}
    return named(program(text, **{name: array.astype(np.float32) for name, array in weights.items()}))


def narrow_products(result):
    return sum(kept.reason == REASON for kept in result.quantization.wide)


@pytest.mark.parametrize(("text", "ups"), [(PLAIN, 1), (GEMMS, 1), (GATED, 2)], ids=["plain", "gemms", "gated"])
def test_outlier_neurons_stay_in_floats_and_the_rest_takes_the_fastest_form(text, ups):
    result = quantized(model := block(text), samples(*ROWS), bounds={"cosine": 0.999})
    assert result.quantization.forms == {"int8": ups + 1}
    assert narrow_products(result) == ups + 1
    assert noise(model, result, samples(7, 64, count=3, first=50)) < 0.04


@pytest.mark.parametrize(
    ("text", "gain", "rows"),
    [
        (PLAIN, 1, 48),
        (PLAIN, 300, 4),
        (PLAIN + "; Neg(h)", 300, 48),
        (PLAIN.replace("Softplus", "Softmax"), 300, 48),
        (PLAIN + "; MatMul(Tanh(x), u)", 300, 48),
    ],
    ids=["no outliers", "few rows", "another reader", "not elementwise", "a shared weight"],
)
def test_a_block_that_stays_whole(text, gain, rows):
    result = quantized(block(text, gain), samples(rows, 64), max_error=0.5)
    assert result.quantization.forms
    assert not narrow_products(result)


def test_keeping_one_product_leaves_its_siblings_free():
    result = quantized("x[N,256]: MatMul(x, U[256,256]); MatMul(x, V[256,256])", samples(32, 256), keep=["MatMul0"])
    assert [kept.node for kept in result.quantization.wide] == ["MatMul0"]
    assert result.quantization.forms == {"int8": 1}
