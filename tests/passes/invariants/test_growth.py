import onnx
import pytest

from tests.passes.programs import leaves
from tests.support import ops, optimized, parse

LINEAR_ATTENTION = (
    "x[N,8]: h = Relu(MatMul(x, W[8,8])); Div(MatMul(h, MatMul(T10(h), h)), MatMul(h, T10(ReduceSum(h, [0]))))"
)
SMALL = {"N": 2, "M": 2, "B": 1}


def inner_operands(model):
    """The inputs that one MatMul multiplies with each other."""
    return next(list(node.input) for node in model.graph.node if node.op_type == "MatMul")


@pytest.mark.parametrize("target", ["portable", "ort-cpu", "tensorrt"])
@pytest.mark.parametrize(
    "text",
    [
        "a[N,16] b[16,N] c[N,16]: MatMul(a, MatMul(b, c))",
        "a[N,16] b[16,M] c[M,16]: MatMul(a, MatMul(b, c))",
        "a[B,N,16] b[B,16,N] c[B,N,16]: MatMul(a, MatMul(b, c))",
    ],
)
def test_a_small_example_size_does_not_make_a_chain_quadratic(text, target):
    assert inner_operands(leaves(text, target=target, sizes=SMALL)) == ["b", "c"]


def test_a_chain_is_still_regrouped_at_the_same_degree():
    assert inner_operands(leaves("a[N,2,64] b[64,64] c[64,64]: MatMul(a, MatMul(b, c))", sizes=SMALL)) == ["a", "b"]


def test_linear_attention_holds_no_square_matrix():
    result = leaves(LINEAR_ATTENTION, at=[(3,)])
    shapes = onnx.shape_inference.infer_shapes(result).graph.value_info
    dynamic_axes = [sum(not dim.dim_value for dim in value.type.tensor_type.shape.dim) for value in shapes]
    assert max(dynamic_axes) == 1


def test_a_fused_attention_may_be_decomposed_since_it_is_quadratic_already():
    model = parse("""<ir_version: 10, opset_import: ["" : 18, "com.microsoft" : 1]>
        g (float[1,N,256] x) => (float[1,N,256] y) <float[256,768] w = ?, float[768] b = ?>
        { y = com.microsoft.Attention <num_heads = 4> (x, w, b) }""")
    assert "Softmax" in ops(optimized(model, target="ort-cpu", precision="int8", processor="avx2"))
