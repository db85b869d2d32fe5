"""NaN guards and tiles."""

import numpy as np
import pytest

from tests.passes.programs import leaves, program
from tests.support import check, ops

CAUSAL = np.triu(np.full((4, 4), -np.inf, np.float32), 1)


@pytest.mark.parametrize(
    ("mask", "is_kept"), [("causal", False), ("hides_a_row", True), ("fed", True)], ids=lambda case: case
)
def test_a_nan_guard_goes_only_if_the_mask_leaves_every_row_something(mask, is_kept):
    scores = f"Add(MatMul(x, T021(x)), {mask})"
    text = f"x[N,4,8] fed[4,4]: p = Softmax({scores}); MatMul(Where(IsNaN(p), 0.0, p), x)"
    model = program(
        text, causal=CAUSAL, hides_a_row=CAUSAL + CAUSAL[::-1, ::-1] - np.diag([np.inf, 0, 0, 0]).astype("f")
    )
    assert ("IsNaN" in ops(check(model))) == is_kept


@pytest.mark.parametrize(
    ("length", "target", "is_tiled"), [(1500, "ort-cpu", True), (128, "ort-cpu", False), (1500, "tensorrt", False)]
)
def test_long_attention_is_tiled_on_the_cpu(length, target, is_tiled):
    inputs = f"q[1,3,{length},8] k[1,3,8,{length}] v[1,3,{length},8] mask[{length}]"
    result = leaves(f"{inputs}: MatMul(Softmax(Add(MatMul(q, k), mask)), v)", target=target, at=[(1,)])
    assert (ops(result)["Softmax"] > 1) == is_tiled


def test_tiling_ends_at_one_row_of_one_head():
    text = "q[N,1,2,2] k[N,1,2,9] v[N,1,9,2]: MatMul(Softmax(MatMul(q, k)), v)"
    result = leaves(text, sizes={"N": 10**6}, force=("attention-tiles",))
    assert ops(result)["Softmax"] == 2
