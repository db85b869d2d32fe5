"""TensorRT drops the wrong axis from a vector times a batch of matrices."""

import pytest

from onnxopt.analysis.shapes import Shapes
from onnxopt.graph import from_proto
from onnxopt.targets import TARGETS
from onnxopt.targets.tensorrt.limits.forms import is_vector_times_batch
from tests.passes.programs import leaves

BOX_HEAD = "x[N,32,50]: Reshape(Conv(Softmax<axis=1>(T0213(Reshape(x, [0,4,8,50]))), W[1,8,1,1]), [0,4,50])"


def vector_products(proto):
    Shapes(model := from_proto(proto))
    return [node for node in model.graph.walk() if node.op == "MatMul" and is_vector_times_batch(node)]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("text", [BOX_HEAD, "x[N,3,5]: MatMul(T021(x), W[3])", "x[N,3,5]: MatMul(T021(x), W[3,1])"])
def test_no_target_makes_one(text, target):
    assert not vector_products(leaves(text, target=target))


@pytest.mark.parametrize("opset", [11, 18])
@pytest.mark.parametrize("text", ["x[N,3,5]: MatMul(W[3], x)", "v[K] x[N,2,K,M]: MatMul(v, x)"])
def test_the_tensorrt_target_repairs_one(text, opset):
    assert not vector_products(leaves(text, target="tensorrt", opset=opset))


def test_a_vector_times_one_matrix_stays():
    leaves("v[3] x[3,N]: MatMul(v, x)", "MatMul", target="tensorrt")
