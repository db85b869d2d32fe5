"""GELU, SiLU and HardSwish, however they are written."""

import pytest

from tests.passes.programs import leaves
from tests.support import feeds, session

ERF = "Erf(Div(x, 1.4142135))"


@pytest.mark.parametrize(
    ("text", "left"),
    [
        (f"Mul(Mul(x, Add({ERF}, 1.0)), 0.5)", "Gelu"),
        ("Mul(Mul(0.5, x), Add(1.0, Erf(Mul(0.70710678, x))))", "Gelu"),
        (f"Mul(x, Div(Add({ERF}, 1.0), 2.0))", "Gelu"),
        ("Mul(Mul(x, 0.5), Add(Tanh(Mul(Add(x, Mul(Pow(x, 3.0), 0.044715)), 0.7978846)), 1.0))", "Gelu"),
        ("Mul(Mul(x, 0.5), Add(Tanh(Mul(Mul(x, 0.7978846), Add(Mul(Mul(x, 0.044715), x), 1.0))), 1.0))", "Gelu"),
        ("Div(Mul(x, Clip(Add(x, 3.0), 0.0, 6.0)), 6.0)", "HardSwish"),
        ("Mul(HardSigmoid<alpha=0.16666667>(x), x)", "HardSwish"),
        ("Mul(Sigmoid(x), x)", "Sigmoid Mul"),
        ("Mul(Mul(x, Add(Erf(Div(x, 1.4)), 1.0)), 0.5)", "Div Erf Add Mul Mul"),
        (f"Mul(Mul(y, Add({ERF}, 1.0)), 0.5)", "Div Erf Add Mul Mul"),
        ("Mul(HardSigmoid(x), x)", "HardSigmoid Mul"),
    ],
)
def test_recognized_or_left(text, left):
    leaves(f"x[N,8] y[N,8]: {text}", left, opset=20)


def test_an_older_opset_gets_the_order_that_the_runtime_fuses():
    result = leaves("x[N,8]: Mul(Mul(Add(1.0, Erf(Mul(0.70710678, x))), 0.5), x)", opset=17)
    assert [node.op_type for node in result.graph.node] == ["Div", "Erf", "Add", "Mul", "Mul"]
    assert result.graph.node[3].input[0] == "x"


def test_a_scalar_is_not_given_the_form_that_the_runtime_fuses():
    text = "x[]: Mul(Add(Mul(Tanh(Mul(Add(x, Mul(Pow(x, 3.0), 0.044715)), 0.7978846)), 0.5), 0.5), x)"
    result = leaves(text, opset=17, target="ort-cpu")
    assert session(result, fused=True).run(None, next(feeds(result)))[0].shape == ()
