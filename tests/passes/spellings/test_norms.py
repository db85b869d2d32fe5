"""LayerNorm, RMSNorm and Softmax from their parts."""

import pytest

from tests.passes.programs import leaves
from tests.support import check, ops

MEAN = "ReduceMean({}, [-1])".format
CENTERED = f"m = {MEAN('x')}; d = Sub(x, m)"
SQUARES = MEAN("Pow(x, 2.0)")


@pytest.mark.parametrize(
    ("text", "left"),
    [
        (f"{CENTERED}; Add(Mul(Div(d, Sqrt(Add({MEAN('Pow(d, 2.0)')}, 1e-5))), G[8]), B[8])", "LayerNormalization"),
        (f"{CENTERED}; Mul(Reciprocal(Sqrt(Add(1e-5, {MEAN('Mul(d, d)')}))), d)", "LayerNormalization"),
        (f"{CENTERED}; Mul(d, Mul(G[8], Pow(Add(Sub({SQUARES}, Mul(m, m)), 1e-5), -0.5)))", "LayerNormalization"),
        (f"Mul(G[8], Mul(x, Div(1.0, Sqrt(Add({SQUARES}, 1e-6)))))", "RMSNormalization"),
        ("Div(x, Sqrt(Add(Div(ReduceSum(Mul(x, x), [2]), 8.0), 1e-6)))", "RMSNormalization"),
        ("e = Exp(Sub(x, ReduceMax(x, [1]))); Div(e, ReduceSum(e, [1]))", "Softmax"),
    ],
)
def test_recognized(text, left):
    leaves(f"x[N,8,8]: {text}", left, opset=23)


@pytest.mark.parametrize(
    "text",
    [
        f"{CENTERED}; Div(d, Sqrt(Add(ReduceMean(Pow(d, 2.0), [1]), 1e-5)))",
        f"{CENTERED}; Div(d, Add(Sqrt({MEAN('Pow(d, 2.0)')}), 0.1))",
        "Div(x, Sqrt(Add(Div(ReduceSum(Mul(x, x), [2]), 7.0), 1e-6)))",
        "e = Exp(Sub(x, ReduceMax(x, [1]))); Div(e, ReduceSum(e, [2]))",
    ],
)
def test_look_alikes_are_left(text):
    assert not {"LayerNormalization", "RMSNormalization", "Softmax"} & set(ops(leaves(f"x[N,8,8]: {text}", opset=23)))


def test_a_norm_across_rows_is_spelled_with_products_on_the_cpu_and_read_back():
    first = leaves("x[2,16,512] g[16]: T021(LayerNormalization(T021(x), g))", target="ort-cpu")
    assert ops(first)["MatMul"] == 2
    assert ops(check(first, target="tensorrt"))["ReduceMean"] == 2


def test_the_parts_return_where_the_opset_has_no_operator():
    leaves(f"x[N,8]: Mul(Mul(x, Pow(Add({SQUARES}, 1e-6), -0.5)), G[8])", "Pow ReduceMean Add Sqrt Div Mul")


@pytest.mark.parametrize(("target", "left"), [("ort-cpu", "Sum"), ("tensorrt", "Add")])
def test_the_residual_before_a_layer_norm(target, left):
    leaves("x[1,64,64] y[1,64,64]: LayerNormalization(Add(x, y), G[64])", f"{left} LayerNormalization", target=target)


@pytest.mark.parametrize(("target", "left"), [("ort-cpu", "Transpose ReduceMax"), ("tensorrt", "ReduceMax")])
def test_the_cpu_reduces_along_rows(target, left):
    leaves("x[2,512,64]: ReduceMax<keepdims=0>(x, [1])", left, target=target)
