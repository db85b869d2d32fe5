"""One-hot products are lookups."""

import numpy as np
import pytest

from tests.passes.programs import leaves, program
from tests.support import check, ops, session

COMPARED = "Cast<to=1>(Equal(Unsqueeze(i, [-1]), steps))"


@pytest.mark.parametrize("one_hot", ["OneHot(i, 64, [0.0,1.0])", COMPARED])
def test_a_one_hot_product_is_a_gather_also_for_indices_out_of_range(one_hot):
    model = program(f"int64 i[2,512]: Tanh(Add(MatMul({one_hot}, W[64,32]), B[32]))", steps=np.arange(64))
    result = check(model)
    assert "Gather" in ops(result)
    assert not {"MatMul", "Gemm", "Tanh"} & set(ops(result))
    feed = {"i": np.resize(np.arange(-70, 70), (2, 512))}
    np.testing.assert_allclose(session(result).run(None, feed), session(model).run(None, feed), atol=1e-6)


@pytest.mark.parametrize("one_hot", ["OneHot(i, 64, [0.5,1.0])", COMPARED])
def test_other_vectors_are_multiplied(one_hot):
    model = program(f"int64 i[2,512]: MatMul({one_hot}, W[64,32])", steps=np.arange(64) // 2)
    assert "Gather" not in ops(check(model))


@pytest.mark.parametrize(
    ("text", "left"),
    [
        ("int64 i[512]: Mul(Gather(T[8,16], i), S[16])", "Gather"),
        ("int64 i[4]: Tanh(Gather(T[512,16], i))", "Gather Tanh"),
        ("int64 i[512]: Add(Gather(T[8,16], i), P[512,16])", "Gather Add"),
    ],
)
def test_work_moves_into_a_small_table(text, left):
    leaves(text, left)
