"""Scales, shifts and padding fold into the contraction beside them."""

import pytest

from tests.passes.programs import leaves

NORM = "BatchNormalization({}, G[4], B[4], M[4], [1.0,2.0,0.5,3.0])".format
IMAGE = "x[N,4,6,6]:"


@pytest.mark.parametrize(
    ("text", "left"),
    [
        (f"{IMAGE} {NORM('Conv(x, W[4,4,3,3])')}", "Conv"),
        (f"{IMAGE} {NORM('ConvTranspose(x, W[4,4,3,3])')}", "ConvTranspose"),
        (f"{IMAGE} Conv<group=2>({NORM('x')}, W[6,2,3,3])", "Conv"),
        (f"{IMAGE} Add(Conv(x, W[4,4,3,3], A[4]), B[4,1,1])", "Conv"),
        (f"{IMAGE} Conv<pads=[1,1,1,1]>(Div(x, S[4,1,1]), W[4,4,3,3])", "Conv"),
        (f"{IMAGE} Conv(Pad(x, [0,0,1,2,0,0,0,1]), W[4,4,3,3])", "Conv"),
        (f"{IMAGE} Mul(MaxPool<kernel_shape=[2,2]>(Relu(Conv(x, W[4,4,3,3]))), 2.0)", "Conv Relu MaxPool"),
        ("x[N,4]: Sub(B[5], Mul(MatMul(x, W[4,5]), S[5]))", "Gemm"),
        ("x[N,4]: MatMul(Add(Neg(x), B[4]), W[4,5])", "Gemm"),
        ("x[N,3,4]: Mul(T021(MatMul(x, W[4,5])), S[5,1])", "MatMul Transpose"),
        ("x[N,4]: Add(Mul(Add(Mul(x, 2.0), A[4]), S[4]), 1.0)", "Mul Add"),
    ],
)
def test_fires(text, left):
    leaves(text, left, skip=("conv-2d",))


@pytest.mark.parametrize(
    ("text", "left"),
    [
        (f"{IMAGE} Conv<pads=[1,1,1,1]>(Add(x, B[4,1,1]), W[4,4,3,3])", "Add Conv"),
        (f"{IMAGE} Mul(Conv(x, W[4,4,3,3]), S[4])", "Conv Mul"),
        (f"{IMAGE} Mul(Relu(Conv(x, W[4,4,3,3])), -2.0)", "Conv Relu Mul"),
        (f"{IMAGE} y = Conv(x, W[4,4,3,3]); y; Mul(y, 2.0)", "Conv Mul"),
        (f"{IMAGE} Conv(Pad(x, [0,0,1,1,0,0,1,1], 1.0), W[4,4,3,3])", "Pad Conv"),
        (f'{IMAGE} Conv(Pad<mode="edge">(x, [0,0,1,1,0,0,1,1]), W[4,4,3,3])', "Pad Conv"),
        ("x[N,4]: Div(2.0, MatMul(x, W[4,5]))", "MatMul Div"),
        ("x[N,4]: Sub(Add(x, 12582912.0), 12582912.0)", "Add Sub"),
    ],
)
def test_refuses(text, left):
    leaves(text, left, skip=("batch-norm",))


@pytest.mark.parametrize(("shift", "left"), [("B[16,1,1]", "BatchNormalization"), ("B[16]", "Mul Add")])
def test_a_scale_and_shift_by_channel_is_one_pass(shift, left):
    leaves(f"x[N,16,16,16]: Add(Mul(x, S[16,1,1]), {shift})", left, force=("batch-norm",))
