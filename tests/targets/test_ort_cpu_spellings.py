"""Spellings that suit the CPU provider's kernels. Each is forced, so that small models show it."""

import numpy as np
import pytest

from tests.passes.programs import program
from tests.support import SIZES, check, session

REPEAT = 'Resize<coordinate_transformation_mode="asymmetric", nearest_mode="floor">(x, , {})'


def forced(name, text, left=None, at=SIZES, **arrays):
    return check(program(text, **arrays), left, at=at, target="ort-cpu", passes=(name, "dce"), force=(name,))


def filter_shapes(model):
    return sorted(tuple(tensor.dims) for tensor in model.graph.initializer if len(tensor.dims) == 4)


@pytest.mark.parametrize(
    ("resize", "conv"),
    [
        (REPEAT.format("[1.0,1.0,2.0,2.0]"), "Conv<pads=[1,1,1,1]>({}, W[3,2,3,3], B[3])"),
        (REPEAT.format("[1.0,1.0,3.0,2.0]"), "Conv<pads=[2,0,1,1]>({}, W[3,2,3,2])"),
        ("Resize(x, , [1.0,1.0,1.0,4.0])", 'Conv<auto_pad="SAME_UPPER">({}, W[3,2,3,5])'),
    ],
)
def test_a_conv_of_repeated_pixels_reads_the_small_image(resize, conv):
    forced("upsampled-conv", f"x[N,2,H,K]: {conv.format(resize)}", "ConvTranspose")


@pytest.mark.parametrize(
    "text",
    [
        'Conv(Resize<mode="linear">(x, , [1.0,1.0,2.0,2.0]), W[3,2,3,3])',
        'Conv(Resize<coordinate_transformation_mode="asymmetric">(x, , [1.0,1.0,3.0,3.0]), W[3,2,3,3])',
        f"Conv({REPEAT.format('[1.0,1.0,2.1,2.0]')}, W[3,2,3,3])",
        f"Conv<strides=[2,2]>({REPEAT.format('[1.0,1.0,2.0,2.0]')}, W[3,2,3,3])",
        f"Conv<pads=[3,3,3,3]>({REPEAT.format('[1.0,1.0,2.0,2.0]')}, W[3,2,3,3])",
    ],
)
def test_other_enlargements_stay(text):
    forced("upsampled-conv", f"x[1,2,4,4]: {text}", "Resize Conv")


def test_odd_channels_are_padded_through_what_works_by_channel():
    depthwise = "Conv<group=18, pads=[1,1,1,1]>(Sigmoid(Conv(Cast<to=1>(x), V[18,4,1,1], A[18])), D[18,1,3,3], B[18])"
    text = f"uint8 x[N,4,H,K]: y = Clip({depthwise}, 0.1, 6.0); Conv(y, W[16,18,1,1]); Conv(y, U[32,18,1,1])"
    result = forced("fill-blocks", text)
    assert filter_shapes(result) == [(16, 32, 1, 1), (32, 1, 3, 3), (32, 4, 1, 1), (32, 32, 1, 1)]


@pytest.mark.parametrize("tail", ["Conv(Softmax<axis=1>(y), W[16,18,1,1])", "Conv(y, W[16,18,1,1]); y"])
def test_but_not_where_they_would_show(tail):
    result = forced("fill-blocks", f"uint8 x[N,4,H,K]: y = Conv(Cast<to=1>(x), V[18,4,1,1]); {tail}")
    assert filter_shapes(result) == [(16, 18, 1, 1), (18, 4, 1, 1)]


@pytest.mark.parametrize(
    ("width", "filters"), [(20, (15, 4, 3, 7)), (8, (12, 4, 3, 6)), (7, (3, 4, 3, 3)), ("K", (3, 4, 3, 3))]
)
def test_a_few_filters_compute_several_columns(width, filters):
    text = f"uint8 x[N,4,H,{width}]: Conv<pads=[1,2,1,0], strides=[2,1]>(Cast<to=1>(x), W[3,4,3,3], B[3])"
    result = forced("fill-blocks", text)
    assert filter_shapes(result) == [filters]


def test_prelu_in_parts_keeps_infinities_and_nan():
    slopes = np.array([0.25, -2, 3], np.float32)
    model, result = (
        program("x[N,3]: PRelu(x, a)", a=slopes),
        forced("prelu", "x[N,3]: PRelu(x, a)", "Relu Min Mul Add", a=slopes),
    )
    feed = {"x": np.repeat(np.array([[np.inf], [-np.inf], [np.nan], [-1]], np.float32), 3, 1)}
    np.testing.assert_array_equal(session(result).run(None, feed), session(model).run(None, feed))


@pytest.mark.parametrize(
    ("text", "left"),
    [
        ("x[N,2]: PRelu(x, [0.5,0.5])", "LeakyRelu"),
        ("x[N,2] a[2]: PRelu(x, a)", "PRelu"),
        ("x[N,2]: Reciprocal(PRelu(x, [0.5,0.25]))", "PRelu Reciprocal"),
    ],
)
def test_other_slopes(text, left):
    forced("prelu", text, left)


@pytest.mark.parametrize(
    ("text", "left"),
    [
        ("x[N,4,H,K]: Softmax<axis=1>(x)", "ReduceMax Sub Exp ReduceSum Div"),
        ("x[1,80,64,64]: Softmax<axis=1>(x)", "Transpose Softmax Transpose"),
        ("x[N,64,4]: Softmax(x)", "Softmax"),
    ],
)
def test_a_softmax_over_channels(text, left):
    check(program(text), left, target="ort-cpu")
