"""Models from scikit-learn in lower precisions."""

import numpy as np
import pytest

import onnxopt
from tests.quantization.models import normal, quantized, samples
from tests.support import ops, parse, session

HEADER = '<ir_version: 8, opset_import: ["" : 17, "ai.onnx.ml" : 1]>'
SCALER = "ai.onnx.ml.Scaler<offset=[0.5,0.0,-1.0], scale=[1.0,2.0,0.5]>(x)"
ZIPMAP = "ai.onnx.ml.ZipMap<classlabels_int64s=[0,1,2]>(p)"


def perceptron(first="Identity(x)", last="Identity(p)", result="float[N,3]"):
    return parse(f"""{HEADER} g (float[N,3] x) => ({result} y)
        <float[3,256] u = ?, float[256,256] v = ?, float[256,3] w = ?> {{
        s = {first} a = MatMul(s, u) b = Relu(a) c = MatMul(b, v) d = Relu(c) e = MatMul(d, w)
        p = Softmax<axis=1>(e) y = {last} }}""")


@pytest.mark.parametrize("parts", [{"first": SCALER}, {"last": ZIPMAP, "result": "seq(map(int64,float))"}], ids=str)
def test_a_perceptron_is_quantized_between_them(parts):
    model = perceptron(**parts)
    assert quantized(model, samples(64, 3)).model.ByteSize() < model.ByteSize() / 2


def test_the_coefficients_of_a_linear_model_are_quantized():
    coefficients = ",".join(f"{number:.4f}" for number in normal(256 * 128) / 16)
    model = parse(f"""{HEADER} g (float[N,256] x) => (float[N,128] y) {{
        y = ai.onnx.ml.LinearRegressor<targets=128, coefficients=[{coefficients}]>(x) }}""")
    result = quantized(model, samples(32, 256))
    assert sum(result.quantization.forms.values()) == 1


def test_they_stay_in_fp32_in_an_fp16_model():
    model, feed = perceptron(SCALER), {"x": normal(8, 3)}
    result = onnxopt.optimize(model, precision="fp16", inputs=feed, recover=False).model
    assert ops(result)["Scaler"] == 1
    np.testing.assert_allclose(session(result).run(None, feed), session(model).run(None, feed), atol=5e-3)
