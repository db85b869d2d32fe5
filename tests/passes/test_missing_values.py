"""An input's NaN or infinity, which may stand for a missing pixel, reaches the same results after a rewrite."""

import numpy as np
import pytest

from tests.passes.programs import program
from tests.support import feeds, ops, optimized, session

WIDE = "Conv<pads=[1,1,1,1]>({}, W[64,64,3,3])"
FEW_FILTERS = "Conv<pads=[1,1,1,1]>({}, F[1,64,3,3])"
IMAGE = "x[1,64,16,16]"
MIXING = {
    "winograd": ("winograd", WIDE),
    "few filters": ("fill-blocks", FEW_FILTERS),
    "odd channels": ("fill-blocks", "Conv(Tanh(Conv({}, V[18,64,1,1])), U[16,18,1,1])"),
    "zero taps": ("conv-2d", "ConvTranspose<strides=[2,2]>({}, W[64,2,3,3])"),
    "enlarged": ("upsampled-conv conv-2d", "Conv(Resize({}, , [1.0,1.0,3.0,3.0]), W[2,64,3,3])"),
    "dilated taps": ("trt-windows", "ConvTranspose<strides=[2,2], dilations=[3,2]>({}, W[64,2,3,3])"),
}
RAW = [
    "x",
    "Div(Sub(x, M[64,1,1]), 4.0)",
    "T0132(x)",
    "Conv(x, P[64,64,1,1])",
    "Mul(x, ReduceMean(x, [1]))",
]


def rewritten(model, passes):
    names = tuple(passes.split())
    if passes.startswith("trt-"):
        return optimized(model, target="tensorrt", passes=(*names, "dce"))
    return optimized(model, target="ort-cpu", passes=(*names, "dce"), force=names)


def assert_same_with(missing, model, result):
    feed = next(feeds(model))
    feed["x"][0, ..., 5, 5][..., 0] = missing
    (expected,), (actual,) = (session(each).run(None, feed) for each in (model, result))
    assert np.isfinite(expected).any()
    np.testing.assert_array_equal(np.isfinite(actual), np.isfinite(expected))
    np.testing.assert_allclose(actual[np.isfinite(actual)], expected[np.isfinite(expected)], rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("source", RAW)
@pytest.mark.parametrize(("passes", "text"), MIXING.values(), ids=MIXING)
def test_a_missing_pixel_spreads_no_further(passes, text, source):
    model = program(f"{IMAGE}: {text.format(source)}")
    result = rewritten(model, passes)
    for missing in (np.nan, np.inf):
        assert_same_with(missing, model, result)


@pytest.mark.parametrize(
    ("source", "fires"),
    [
        ("Conv<pads=[1,1,1,1]>(x, V[64,4,3,3])", False),
        ("Conv<pads=[2,2,2,2]>(x, V[64,4,5,5])", True),
        ("Add(Conv(x, U[64,4,1,1]), Conv<pads=[2,2,2,2]>(x, V[64,4,5,5]))", True),
        ("Add(Conv(other, U[64,4,1,1]), Conv<pads=[2,2,2,2]>(x, V[64,4,5,5]))", False),
        ("Add(style, Conv<pads=[2,2,2,2]>(x, V[64,4,5,5]))", True),
        ("InstanceNormalization(Conv(x, U[64,4,1,1]), S[64], B[64])", True),
    ],
)
def test_tiles_are_made_where_the_model_spreads_it_as_far(source, fires):
    model = program(f"x[1,4,16,16] other[1,4,16,16] style[1,64,1,1]: {WIDE.format(source)}")
    assert ("Gather" in ops(rewritten(model, "winograd"))) == fires


def test_convolutions_that_have_become_tiles_still_count():
    text = "Conv<pads=[2,2,2,2]>(x, V[64,4,5,5])"
    for _ in range(4):
        text = WIDE.format(f"Relu({text})")
    tiled = rewritten(program(f"x[1,4,16,16]: {FEW_FILTERS.format(text)}"), "winograd")
    result = rewritten(tiled, "fill-blocks")
    assert ops(result)["Gather"] == 4
    assert (16, 64, 3, 18) in [tuple(tensor.dims) for tensor in result.graph.initializer]


@pytest.mark.parametrize(("queries", "is_kept"), [("memory", False), ("x", True), ("Log(Abs(memory))", True)])
def test_a_guard_that_catches_the_nan_of_a_query_stays(queries, is_kept):
    scores = f"MatMul({queries}, T0132(memory))"
    model = program(f"x[1,2,8,8] memory[1,2,8,8]: p = Softmax({scores}); MatMul(Where(IsNaN(p), 0.0, p), memory)")
    result = optimized(model)
    assert ("IsNaN" in ops(result)) == is_kept
    assert_same_with(np.nan, model, result)
