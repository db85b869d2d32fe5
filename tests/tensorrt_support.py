"""What the tests of TensorRT share."""

import importlib.util

import onnx
import pytest

from onnxopt.analysis.shapes import Shapes
from onnxopt.graph import from_proto
from onnxopt.runtime.gpu.driver import find_gpu
from onnxopt.runtime.runner import RunError
from onnxopt.targets.tensorrt.limits import find_blockers
from onnxopt.targets.tensorrt.limits.deployment import deployment_named
from onnxopt.targets.tensorrt.runtime.kernels import read_layers
from onnxopt.targets.tensorrt.runtime.profiles import covering
from tests.support import feeds, parse

HAS_RTX = importlib.util.find_spec("tensorrt_rtx") is not None

needs_rtx = pytest.mark.skipif(not HAS_RTX, reason="the rtx extra is not installed")
needs_gpu = pytest.mark.skipif(isinstance(find_gpu(), str), reason=f"it runs an engine, and {find_gpu()}")
needs_no_gpu = pytest.mark.skipif(not isinstance(find_gpu(), str), reason="it is about machines without a GPU")

DENSE = "g (float[N,8] x) => (float[N,4] y) <float[8,4] w = ?> { m = MatMul(x, w) y = Relu(m) }"
ATTENTION = """
g (float[2,4,32,64] q, float[2,4,64,32] k, float[2,4,32,64] v, int64[2,1,1,32] mask) => (float[2,4,32,64] y)
<float scale = {0.125}, float one = {1}, float least = {-3.4e38}> {
    kept = Cast<to=1>(mask)
    dropped = Sub(one, kept)
    bias = Mul(dropped, least)
    scores = MatMul(q, k)
    scaled = Mul(scores, scale)
    masked = Add(scaled, bias)
    p = Softmax(masked)
    y = MatMul(p, v)
}"""


def saved(folder, model, name="model.onnx", opset=18):
    onnx.save(parse(model, opset) if isinstance(model, str) else model, path := folder / name)
    return path


def blockers(model, tensorrt="rtx"):
    Shapes(editable := from_proto(parse(model) if isinstance(model, str) else model))
    return find_blockers(editable, deployment_named(tensorrt))


RANGE = [(3, 5, 2), (1, 1, 1), (5, 6, 7)]
"""The typical, least and greatest sizes of the symbols."""


class RealBuilder:
    """TensorRT's builder, as the `builder` fixture gives it."""

    def __init__(self, trial, folder):
        self._trial, self._folder = trial, folder

    def output_shapes(self, model, examples=None):
        """Build for the range of some feeds, and give the shapes that TensorRT finds for the first."""
        examples = examples or list(feeds(model, RANGE))
        typical = {name: array.shape for name, array in examples[0].items()}
        return self._trial(saved(self._folder, model), [covering(examples)], [typical]).output_shapes[0]

    def kernels(self, model):
        profile = covering([next(feeds(model))])
        return read_layers(self._trial(saved(self._folder, model), [profile], []).layers, profile.shapes).kernels

    def refusal(self, model, examples=None):
        """TensorRT's reason for not building a model. None if it builds."""
        try:
            self.output_shapes(model, examples)
        except RunError as error:
            return str(error)
        return None
