"""Samples that the original refuses, inputs that hold sizes, and inputs that are maps."""

import json

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator

import onnxopt
from onnxopt.errors import InputError
from tests.passes.programs import program
from tests.support import parse

POSITIONS = """g (float[1,T,16] x) => (float[1,T,16] y)
    <int64[1] zero = {0}, float ten = {10}, float[32,16] table = ?, float[16,256] w1 = ?, float[256,16] w2 = ?> {
    n = Shape<start = 1, end = 2>(x)
    p = Slice(table, zero, n, zero)
    e = Add(x, p)
    h = MatMul(e, w1)
    r = Relu(h)
    y = MatMul(r, w2)
}"""


def sample(length, scale=1, width=16):
    return {"x": np.random.default_rng(length).standard_normal((1, length, width), np.float32) * scale}


@pytest.fixture
def files(tmp_path):
    """The model, and a folder in which the first sample is too long for it and the last too wide."""
    onnx.save(parse(POSITIONS), model := tmp_path / "model.onnx")
    (folder := tmp_path / "samples").mkdir()
    for index, feed in enumerate([sample(40), sample(8), sample(9), sample(8, width=17)]):
        np.savez(folder / f"{index}.npz", **feed)
    return model, folder


def named(result):
    return sorted(warning.split(",")[0][-5:] for warning in result.warnings if "the original refuses" in warning)


def test_verification_goes_on_without_them(files):
    result = onnxopt.optimize(files[0], inputs=files[1])
    assert result.verified
    assert named(result) == ["0.npz", "3.npz"]
    assert result.verification.sizes == ({"T": 8}, {"T": 9})


def test_compare_goes_on_without_them(files):
    result = onnxopt.compare(files[0], files[0], inputs=files[1])
    assert result.agrees
    assert named(result) == ["0.npz", "3.npz"]


def test_bench_goes_on_without_them(files):
    result = onnxopt.bench([files[0], files[0]], inputs=files[1], backends=["ort-cpu"], seconds=0.01)
    assert {row.sizes["T"] for row in result.rows} == {8, 9}
    assert named(result) == ["0.npz", "3.npz"]


def test_quantizing_goes_on_without_them(files):
    result = onnxopt.optimize(files[0], inputs=files[1], target="ort-cpu", processor="avx2", precision="int8")
    assert result.quantization.calibration_feeds + result.quantization.held_back_feeds == 2
    assert named(result) == ["0.npz", "3.npz"]


def test_the_others_still_give_the_ranges_for_fp16():
    good = sample(8, scale=30_000)
    result = onnxopt.optimize(parse(POSITIONS), inputs=[good, sample(40)], precision="fp16", verify=False)
    assert np.isfinite(ReferenceEvaluator(result.model).run(None, good)[0]).all()
    assert any("Left out the sample number 2," in warning for warning in result.warnings)


def test_with_no_sample_left_it_is_no_success():
    assert not onnxopt.optimize(parse(POSITIONS), inputs=[sample(40), sample(41)]).verified
    with pytest.raises(InputError, match="does not fit"):
        onnxopt.optimize(parse(POSITIONS), inputs=[sample(8, width=17), sample(9, width=17)])


def with_inputs(declarations, body):
    """A program's first run needs usable sizes, so the inputs in `declarations` start as constants."""
    model = program(body, **{name: np.asarray(usable) for name, usable in declarations.items()})
    for tensor in [tensor for tensor in model.graph.initializer if tensor.name in declarations]:
        model.graph.input.append(onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
        model.graph.initializer.remove(tensor)
    return model


RESIZED = 'Resize<mode="linear">({}, , , Concat<axis=0>([1,3], {}))'
PAIR = np.float32([4, 4])
HOLDING_SIZES = {
    "original size": (
        {"size": PAIR},
        "x[1,3,16,16]: end = Cast<to=7>(Floor(Add(Mul(Div(16., ReduceMax(size)), size), 0.5)));"
        + RESIZED.format("Slice(x, [0,0], end, [2,3])", "Cast<to=7>(size)"),
    ),
    "shape and scale": (
        {"shape": PAIR[None], "scale": PAIR[None]},
        "x[1,3,H,W]: " + RESIZED.format("x", "Cast<to=7>(Gather(Div(shape, scale), 0))"),
    ),
    "factor": (
        {"k": np.float32(1)},
        "x[1,3,H,W]: " + RESIZED.format("x", "Cast<to=7>(Mul(Cast<to=1>(Shape<start=2>(x)), k))"),
    ),
    "scales": ({"k": np.float32([1, 1, 2, 2])}, 'x[1,3,8,8]: Resize<mode="linear">(x, , k)'),
    "own size": ({"size": np.float32([6, 8])}, "x[1,3,6,8]: Reshape(Exp(x), Concat<axis=0>([3], Cast<to=7>(size)))"),
    "box": (
        {"box": np.float32([0, 0, 2, 2])},
        "x[1,3,32,32]: a, b = Split(Cast<to=7>(box), [2,2]); Slice(Exp(x), a, b, [2,3])",
    ),
    "integers": ({"size": np.int64([4, 4])}, "x[1,3,8,8]: " + RESIZED.format("x", "size")),
}


@pytest.mark.parametrize(("declarations", "body"), HOLDING_SIZES.values(), ids=HOLDING_SIZES)
def test_an_input_that_holds_sizes_needs_no_flags(declarations, body):
    result = onnxopt.optimize(with_inputs(declarations, body))
    assert result.verified
    assert not result.warnings


ML = '<ir_version: 8, opset_import: ["" : 17, "ai.onnx.ml" : 1]>'
BY_NAME = f"""{ML} g (map(string,float) x) => (float[1,2] y) {{
    v = ai.onnx.ml.DictVectorizer<string_vocabulary = ["a","values"]>(x)
    same = Identity(v)
    y = Exp(same)
}}"""
BY_NUMBER = BY_NAME.replace("(string", "(int64").replace(
    'string_vocabulary = ["a","values"]', "int64_vocabulary = [7,9]"
)
MANY = f"""{ML} g (seq(map(string,float)) x, float[2] z) => (float[2] y) {{ same = Identity(z) y = Exp(same) }}"""


@pytest.mark.parametrize("text", [BY_NAME, BY_NUMBER])
def test_a_map_is_generated_with_the_keys_that_the_graph_shows(text):
    assert onnxopt.optimize(parse(text)).verified


@pytest.mark.parametrize(
    ("text", "feed"),
    [
        (BY_NAME, {"x": {"a": 1, "values": 2.5}}),
        (BY_NUMBER, {"x": {7: 1.0, 9: 2.0}}),
        (MANY, {"x": [{"a": 1.0}, {"b": 2.0}], "z": [1.0, 2.0]}),
    ],
)
def test_a_map_can_be_given(text, feed, tmp_path):
    (file := tmp_path / "feed.json").write_text(json.dumps(feed))
    assert onnxopt.optimize(parse(text), inputs=file).verified
    assert onnxopt.optimize(parse(text), inputs=feed).verified


def test_a_map_can_be_in_a_test_data_set(tmp_path):
    (tmp_path / "input_0.pb").write_bytes(numpy_helper.from_dict({7: np.array(1, np.float32)}).SerializeToString())
    assert onnxopt.optimize(parse(BY_NUMBER), inputs=tmp_path).verified


@pytest.mark.parametrize(("given", "message"), [([1.0], "takes a map"), ({"seven": 1.0}, "wrong type")])
def test_something_else_for_a_map_is_explained(given, message):
    with pytest.raises(InputError, match=message):
        onnxopt.optimize(parse(BY_NUMBER), inputs={"x": given})
