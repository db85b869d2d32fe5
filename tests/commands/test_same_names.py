"""Axes of one name may have different sizes, in every command."""

import numpy as np
import onnx
import pytest

import onnxopt
from onnxopt.errors import InputError
from tests.examples import declared_shape
from tests.support import ops, parse, session
from tests.tensorrt_support import needs_rtx

TWO_TOWERS = """g (float[batch,8] image, float[batch,4] text) => (float[?,?] y) <float[8,4] w = ?> {
    a = MatMul(image, w)
    b = Identity(text)
    y = Gemm<transB = 1>(a, b)
}"""
MASKED = """g (float[batch,4] x, float[batch,4] mask, float[batch,4] extra) => (float[?,?] y) {
    masked = Mul(x, mask)
    y = Concat<axis = 1>(masked, extra)
}"""
ONE_AND_THREE = {"image": np.ones((1, 8), np.float32), "text": np.ones((3, 4), np.float32)}


@pytest.fixture
def towers(tmp_path):
    onnx.save(parse(TWO_TOWERS), path := tmp_path / "towers.onnx")
    return path


def batches(result, *labels):
    return {tuple(sizes.get(label, sizes["batch"]) for label in labels) for sizes in result.verification.sizes}


def test_verification_tries_each_larger_than_the_other_and_at_one():
    tried = batches(onnxopt.optimize(parse(TWO_TOWERS)), "image[0]", "text[0]")
    assert tried == {(1, 1), (2, 2), (3, 2), (2, 3), (1, 2), (2, 1)}


def test_verification_tries_only_what_the_original_accepts():
    tried = batches(onnxopt.optimize(parse(MASKED)), "x[0]", "mask[0]", "extra[0]")
    assert tried == {(1, 1, 1), (2, 2, 2), (1, 2, 2), (2, 1, 2)}


def test_a_sample_may_have_two_sizes_for_a_name(towers, tmp_path):
    result = onnxopt.optimize(towers, saved := tmp_path / "saved.onnx", inputs=[ONE_AND_THREE])
    assert result.verified
    assert not result.warnings
    assert result.verification.sizes[0] == {"batch": 1, "text[0]": 3}
    assert [declared_shape(value)[0] for value in onnx.load(saved).graph.input] == ["batch", "batch"]
    assert onnxopt.compare(towers, saved, inputs=[ONE_AND_THREE]).agrees
    assert onnxopt.inspect(towers, inputs=[ONE_AND_THREE]).sizes == {"batch": 1, "text[0]": 3}


@needs_rtx
def test_tensorrt_builds_for_such_a_sample(towers):
    checked = onnxopt.optimize(towers, target="tensorrt", inputs=[ONE_AND_THREE]).verification.tensorrt
    assert (checked.built, checked.feeds, checked.wrong) == (True, 2, ())


def test_bench_times_such_a_sample(towers):
    rows = onnxopt.bench([towers], inputs=[ONE_AND_THREE], backends=["ort-cpu"], seconds=0.01).rows
    assert [row.sizes for row in rows] == [{"batch": 1, "text[0]": 3}] * 2


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        ({"dims": {"batch": 2}}, [2, 2]),
        ({"shapes": {"text": (2, 4)}}, [2, 2]),
        ({"dims": {"batch": 1, "text[0]": 3}}, [1, 3]),
        ({"dims": {"batch": 1, "image[0]": 3}}, [3, 1]),
        ({"shapes": {"image": (1, 8), "text": (3, 4)}}, [1, 3]),
        ({"inputs": [ONE_AND_THREE]}, [1, 3]),
    ],
)
def test_each_axis_is_fixed_at_its_own_size(sizes, expected):
    result = onnxopt.optimize(parse(TWO_TOWERS), fix_shapes=True, **sizes)
    assert [declared_shape(value)[0] for value in result.model.graph.input] == expected


def test_shapes_that_the_graph_refuses_are_still_an_error():
    with pytest.raises(InputError, match="share the dimension 'batch', which is given as both 2 and 3"):
        onnxopt.optimize(parse(MASKED), shapes={"x": (2, 4), "mask": (3, 4)})


def test_what_only_a_dropped_output_proves_is_not_kept():
    model = parse("""g (float[n,4] a, float[n,4] b) => (float[?,?] both, float[?,?] cut) <int64[1] zero = {0}> {
        both = Concat<axis = 1>(a, b)
        count = Shape<end = 1>(b)
        cut = Slice(a, zero, count, zero)
    }""")
    assert "Slice" not in ops(onnxopt.optimize(model).model)
    result = onnxopt.optimize(model, outputs=["cut"], verify=False).model
    feed = {"a": np.ones((5, 4), np.float32), "b": np.ones((2, 4), np.float32)}
    assert session(result).run(None, feed)[0].shape == (2, 4)


def test_only_the_values_where_a_name_comes_in_get_a_new_one():
    """With more names ONNX Runtime would see equal shapes, and choose a SkipLayerNormalization that is slower."""
    model = parse("""g (float[n,4] a, float[n,4] b) => (float[?,4] y) {
        first = Tanh(b)  second = Sigmoid(first)  both = Mul(a, second)  same = Identity(both)  y = Exp(same) }""")
    named = onnxopt.optimize(model).model.graph.value_info
    assert {value.name: declared_shape(value)[0] for value in named} == {"first": "onnxopt_0"}
