"""The rounding of weights, apart from any model."""

import numpy as np
import pytest
from onnx import TensorProto

from onnxopt.precision.quantization import weights
from onnxopt.precision.quantization.statistics import SAMPLE_ROWS, Collector
from onnxopt.precision.quantization.weights import Grid
from tests.quantization.models import normal

ONE, ZERO = np.ones(1, np.float32), np.zeros(1, np.float32)
GRIDS = [Grid(TensorProto.INT8), Grid(TensorProto.INT4, 32), Grid(TensorProto.FLOAT8E4M3FN)]


def correlated(rows, width):
    return normal(rows, 16, seed=1) @ normal(16, width, seed=2) + 0.3 * normal(rows, width, seed=3)


def restored(rounded, grid):
    return rounded.codes.astype(np.float32) * grid.per_weight(rounded.steps, len(rounded.codes))


@pytest.mark.parametrize("inputs", [63, 64, 1600])
@pytest.mark.parametrize("has_feedback", [False, True])
def test_neighbouring_codes_cannot_saturate_sixteen_bits(inputs, has_feedback):
    """A processor with VNNI would never show the fault."""
    exact = abs(normal(inputs, 40)) + 2
    shares = weights.feedback(correlated(256, inputs)) if has_feedback else ()
    codes = weights.round_weights(exact, ONE, ZERO, Grid(TensorProto.INT8, limits_pairs=True), shares).codes
    codes = codes.astype(int)
    assert 120 < abs(codes[:-1:2] + codes[1::2]).max() <= 128
    assert abs(codes).max() > 64, "the limit is to keep more than seven bits"


@pytest.mark.parametrize("grid", GRIDS, ids=["int8", "int4", "fp8"])
def test_feedback_lowers_the_error_on_rows_that_it_has_not_seen(grid):
    exact, rows = normal(128, 48), correlated(1024, 128)
    plain, fitted = (
        np.linalg.norm(rows[512:] @ (exact - restored(weights.round_weights(exact, ONE, ZERO, grid, shares), grid)))
        for shares in ((), weights.feedback(rows[:512].copy()))
    )
    assert fitted < 0.7 * plain


def test_the_drift_is_what_the_bias_must_make_up():
    exact, mean, grid = normal(64, 8), normal(64, 1, seed=1) + 5, GRIDS[1]
    rounded = weights.round_weights(exact, ONE, mean, grid, ())
    np.testing.assert_allclose(mean.T @ restored(rounded, grid) + rounded.drift, mean.T @ exact, atol=1e-3)


@pytest.mark.parametrize("grid", GRIDS, ids=["int8", "int4", "fp8"])
def test_zeros_and_constant_samples_give_finite_codes(grid):
    shares = weights.feedback(np.ones((128, 32), np.float32))
    assert not restored(weights.round_weights(np.zeros((32, 4), np.float32), ONE, ZERO, grid, shares), grid).any()


@pytest.mark.parametrize("feeds", [20, 200])
def test_statistics_do_not_grow_with_the_feeds(feeds, tmp_path):
    collector, activations = Collector(-1, None, feeds, tmp_path / "rows"), normal(feeds, 300, 4)
    for activation in activations:
        collector.add(activation)
    seen = collector.result()
    assert len(seen.low) == 16
    assert SAMPLE_ROWS <= len(seen.sample()) < SAMPLE_ROWS + feeds
    np.testing.assert_array_equal(seen.high.max(0), activations.max((0, 1)))
    np.testing.assert_allclose(seen.mean, activations.mean((0, 1)), atol=1e-5)
