"""Chains whose engines read tensors of a size that depends on the data."""

import shutil

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import onnxopt
from onnxopt.runtime.runner import RunError
from onnxopt.runtime.settings import Settings
from onnxopt.targets.tensorrt.runtime.runner import chain_on_gpu
from tests.support import parse
from tests.tensorrt_support import saved

TAIL = "f = Cast<to=1>(found) a = Neg(f) y = Exp(a)"
NON_ZERO = f"g (float[N,5] x) => (float[2,K] y) {{ r = Relu(x) found = NonZero(r) {TAIL} }}"
BOXES = f"""g (float[1,50,4] boxes, float[1,3,50] scores) => (float[K,3] y)
<int64[1] most = {{7}}, float[1] overlap = {{0.5}}, float[1] never = {{100}}> {{
    found = NonMaxSuppression(boxes, scores, most, overlap, never) {TAIL}
}}"""
TOP = f"""g (float[40] x, float[1] share) => (float[K] y) <float[1] one = {{1}}> {{
    s = Abs(share) c = Add(s, one) k = Cast<to=7>(c) v, found = TopK(x, k) {TAIL}
}}"""


def partition(folder, text, **options):
    cuts = ["NonZero", "NonMaxSuppression", "TopK"]
    exclude = [op for op in cuts if op in text]
    return onnxopt.partition(
        saved(folder, text), folder / "chain", exclude=exclude, min_size=3, optimize=False, **options
    )


@pytest.mark.parametrize(
    ("text", "dims", "least", "most"),
    [(NON_ZERO, {"N": (1, 2, 6)}, (2, 0), (2, 30)), (BOXES, {}, (0, 3), (21, 3)), (TOP, {}, (0,), (40,))],
    ids=["NonZero", "a silent detector", "TopK"],
)
def test_the_model_sets_the_bound(simulate, tmp_path, text, dims, least, most):
    simulate()
    result = partition(tmp_path, text, dims=dims)
    span = result.pieces[-1].shapes["found"]
    assert (span.min, span.max) == (least, most) and not any("accepts only" in warning for warning in result.warnings)


def test_a_given_bound_holds_from_0_and_a_size_beyond_it_is_named(simulate, tmp_path):
    simulate()
    partition(tmp_path, NON_ZERO, dims={"N": 2, "cut_size_0": 8})
    with chain_on_gpu(tmp_path / "chain", Settings()) as runner:
        assert runner.run({"x": np.zeros((2, 5), "f")})["y"].shape == (2, 0)
        with pytest.raises(RunError, match=r"the shape \[2, 10\] for 'found', only from \[2, 0\] to \[2, 8\]"):
            runner.run({"x": np.ones((2, 5), "f")})
    with pytest.raises(onnxopt.InputError, match="Did you mean 'cut_size_0'"):
        partition(tmp_path, NON_ZERO, dims={"cut_size_1": 8})


def test_partitioning_again_leaves_a_copy_of_a_piece_whole(simulate, tmp_path):
    simulate()
    text = "g (float[2,32] x) => (float[2,32] y) <float[32,32] w = ?> { y = MatMul(x, w) }"
    for scale in (1, 2):
        model = parse(text)
        weights = scale * numpy_helper.to_array(model.graph.initializer[0])
        model.graph.initializer[0].CopyFrom(numpy_helper.from_array(weights, "w"))
        onnx.save(model, tmp_path / f"{scale}.onnx", save_as_external_data=True, location=f"{scale}.bin")
        result = onnxopt.partition(tmp_path / f"{scale}.onnx", tmp_path / "chain", optimize=False)
        shutil.copy(tmp_path / "chain/piece0.onnx", tmp_path / f"chain/copy{scale}.onnx")
    once, twice = (
        numpy_helper.to_array(onnx.load(tmp_path / f"chain/copy{n}.onnx").graph.initializer[0]) for n in (1, 2)
    )
    np.testing.assert_array_equal(2 * once, twice)
    assert any("piece0.onnx.data is left over" in warning for warning in result.warnings)
