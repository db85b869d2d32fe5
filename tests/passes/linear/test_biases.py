"""Biases around attention."""

import pytest

from tests.passes.programs import leaves
from tests.support import ops


def attention(x="x", probabilities="Softmax({})"):
    heads = f"T{{0}}(Reshape(Add(MatMul({x}, {{1}}[64,64]), {{1}}b[64]), [1,128,2,32]))".format
    scores = f"MatMul({heads('0213', 'Q')}, {heads('0231', 'K')})"
    mixed = f"Reshape(T0213(MatMul({probabilities.format(scores)}, {heads('0213', 'V')})), [1,128,64])"
    return f"Add(MatMul({mixed}, O[64,64]), Ob[64])"


@pytest.mark.parametrize(
    ("probabilities", "biases"),
    [("Softmax({})", 2), ("Softmax(Tanh({}))", 3), ("Softmax<axis=2>({})", 4), ("Sigmoid({})", 4)],
)
def test_softmax_cancels_the_keys_bias_and_lets_the_values_through(probabilities, biases):
    result = leaves(f"x[1,128,64]: {attention(probabilities=probabilities)}", passes=("attention-bias", "affine"))
    assert ops(result)["Add"] == biases


@pytest.mark.parametrize(("shift", "left"), [("B[3,1]", "Softmax"), ("B[4]", "Add Softmax"), ("-1e9", "Add Softmax")])
def test_a_shift_of_whole_rows_is_dropped(shift, left):
    leaves(f"x[N,3,4]: Softmax(Add(x, {shift}))", left)


@pytest.mark.parametrize(("norm", "fires"), [("LayerNormalization(x, G[64], B[64])", True), ("Tanh(x)", False)])
def test_the_projections_of_a_layer_norm_need_no_bias(norm, fires):
    result = leaves(f"x[1,128,64]: n = {norm}; {attention('n')}", target="tensorrt", force=("norm-bias",))
    assert (ops(result)["Add"] == 1) == fires


def test_a_spelled_out_layer_norm_keeps_the_scale_that_the_runtime_looks_for():
    deviation = "Sqrt(Add(ReduceMean<axes=[-1]>(Pow(d, 2.0)), 1e-5))"
    norm = f"d = Sub(x, ReduceMean<axes=[-1]>(x)); n = Add(Mul(Div(d, {deviation}), G[64]), B[64])"
    result = leaves(f"x[1,128,64]: {norm}; {attention('n')}", opset=13, force=("norm-bias",))
    assert " ".join(node.op_type for node in result.graph.node[6:10]) == "Div Mul Add MatMul"
