"""One wide product and a Split, or several narrow ones."""

import pytest

from tests.passes.programs import leaves
from tests.support import ops


@pytest.mark.parametrize(
    ("text", "left"),
    [
        ("x[N,3,8]: Add(MatMul(x, Q[8,8]), B[8]); MatMul(x, K[8,2]); MatMul(x, V[8,2])", "MatMul Add Split"),
        ("x[N,8]: Gemm<transB=1>(x, Q[4,8], B[4]); Gemm(x, K[8,6], C[6])", "Gemm Split"),
        ("x[N,4,5,5]: Conv(x, A[2,4,3,3], B[2]); Conv(x, C[6,4,3,3])", "Conv Split"),
        ("x[N,8]: q = MatMul(x, Q[8,4]); Concat<axis=1>(MatMul(x, K[8,6]), q)", "MatMul"),
        ("x[N,8]: Relu(MatMul(x, Q[8,4])); Relu(MatMul(x, K[8,6]))", "MatMul Relu Split"),
        ("x[N,3,8]: Mul(MatMul(x, Q[8,4]), 0.5); MatMul(x, K[8,6])", "MatMul Split"),
        ("x[N,4,5,5]: Conv(x, A[2,4,3,3]); Conv<pads=[1,1,1,1]>(x, C[6,4,3,3])", "Conv Conv"),
        ("x[N,4,5,5]: Conv<group=2>(x, A[2,2,1,1]); Conv<group=2>(x, C[2,2,1,1])", "Conv Conv"),
        ("x[N,8] w[8,4]: MatMul(x, w); MatMul(x, K[8,6])", "MatMul MatMul"),
    ],
)
def test_siblings(text, left):
    leaves(text, left, force=("siblings",), skip=("split-weights",))


def test_the_split_sinks_below_the_shuffles_that_its_parts_share():
    heads = "T0213(Reshape(MatMul(x, {}), [0,0,-1,4]))".format
    text = f"x[2,5,16]: {heads('Q[16,16]')}; {heads('K[16,8]')}; {heads('V[16,8]')}"
    leaves(text, "MatMul Reshape Transpose Split", force=("siblings",), skip=("split-weights",))


@pytest.mark.parametrize(
    ("text", "left"),
    [
        ("x[N,8]: a, b = Split<axis=1>(Gemm(x, W[8,6], B[6]), [2,4]); a; b", "Gemm Gemm"),
        ("x[N,4,5,5]: a, b = Split<axis=1>(Relu(Conv(x, W[6,4,3,3])), [2,4]); a; b", "Conv Conv Relu Relu"),
        ("x[4,8]: a, b = Split(Relu(MatMul(x, W[8,6])), [2,2]); a; b", "MatMul Relu Split"),
        ("x[N,8]: a, b = Split<axis=1>(Softmax(MatMul(x, W[8,6])), [2,4]); a; b", "MatMul Softmax Split"),
        ("x[N,8]: y = MatMul(x, W[8,6]); a, b = Split<axis=1>(y, [2,4]); a; b; y", "MatMul Split"),
    ],
)
def test_a_split_moves_into_the_weights(text, left):
    leaves(text, left, force=("split-weights",), skip=("siblings",))


@pytest.mark.parametrize(("weights", "products"), [("WWW", 1), ("WWV", 3)])
def test_the_steps_of_a_recurrence_share_one_projection(weights, products):
    steps = "; ".join(f"Gemm(Gather<axis=1>(x, {t}), {w}[8,6], B[6])" for t, w in enumerate(weights))
    left = ops(leaves(f"x[N,3,8]: {steps}", force=("batch-steps",)))
    assert left["MatMul"] + left["Gemm"] == products
