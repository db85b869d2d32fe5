"""Each kind of shuffle crosses each kind of operator, down and up, and stays where it would change the meaning."""

import pytest

from tests.passes.programs import leaves
from tests.support import check, ops, parse, shuffles

TARGETS = ("portable", "tensorrt", "ort-cpu")
# Each works on a value {} of shape [N,6,4,2], and keeps its rank.
OPERATORS = [
    "Relu({})",
    "Clip({}, 0.0, 1.0)",
    "Cast<to=11>({})",
    "Mul({}, 2.0)",
    "Add({}, W[2])",
    "Sub(W[6,1,2], {})",
    "PRelu({}, W[6,1,2])",
    "Where(bool:[1,0], {}, W[4,1])",
    "Softmax<axis=1>({})",
    "LogSoftmax<axis=-3>({})",
    "ReduceSum({}, [1,3])",
    "ReduceMax({}, [2])",
    "ArgMax<axis=1>({})",
    "CumSum({}, 1)",
    "LpNormalization<axis=1>({})",
    "Concat<axis=1>({0}, Neg({0}))",
    "Slice({}, [1], [5], [1], [2])",
    "Gather<axis=1>({}, [4,0,2])",
    "Pad({}, [0,1,0,2,0,0,3,0])",
    "Tile({}, [1,2,1,3])",
    "Expand(ReduceSum({}, [2]), [1,1,5,1])",
    "Resize({}, , [1.0,2.0,1.0,1.5])",
    "DequantizeLinear(QuantizeLinear({}, 0.1, uint8:128), 0.1, uint8:128)",
    "QuantizeLinear<axis=3>({}, [0.1,0.2], int8:[0,1])",
]


@pytest.mark.parametrize("operator", OPERATORS)
def test_a_transpose_meets_its_inverse(operator):
    assert not shuffles(leaves(f"x[N,4,2,6]: t = T0312(x); T0231({operator.format('t')})"))


@pytest.mark.parametrize("operator", OPERATORS)
def test_a_transpose_sinks_to_where_the_tensor_is_smaller(operator):
    result = leaves(f"x[64,4,2,6]: t = T0312(x); Slice({operator.format('t')}, [0], [2], [0])", skip=("rows",))
    assert "Transpose" not in [node.op_type for node in result.graph.node][:-1]


@pytest.mark.parametrize("operator", [o for o in OPERATORS if not o.startswith(("Reduce", "ArgMax", "Expand"))])
def test_a_transpose_rises_to_where_the_tensor_is_smaller(operator):
    result = leaves(f"x[2,6,4,2]: t = Tile(x, [8,1,1,1]); T0231({operator.format('t')})")
    assert [node.op_type for node in result.graph.node if "x" in node.input] == ["Transpose"]


@pytest.mark.parametrize(
    "operator",
    [
        "Sigmoid({})",
        "Cast<to=7>({})",
        "Add({}, W[6])",
        "Mul({}, W[3,1])",
        "Where(Less({0}, 0.0), {0}, W[6])",
        "Softmax({})",
        "LayerNormalization({}, W[6], B[6])",
        "CumSum({}, 2)",
        "ReduceMean({}, [2])",
        "ArgMin<axis=2>({})",
        "Concat<axis=2>({0}, Abs({0}))",
        "Slice({}, [1], [4], [2])",
        "Gather<axis=2>({}, [5,1])",
        "Pad({}, [0,0,1,0,0,2])",
        "Tile({}, [1,1,2])",
        "Expand(ReduceMax({}, [2]), [1,1,3])",
        "Resize({}, , [1.0,1.0,2.0])",
        "MatMul({}, W[6,5])",
        "QuantizeLinear<axis=2>({}, [0.1,0.2,0.3,0.1,0.2,0.3], int8:[0,1,2,3,4,5])",
    ],
)
@pytest.mark.parametrize("rows", ["4,3", "12", "2,2,3"])
def test_a_reshape_meets_its_inverse(operator, rows):
    given = "2,6" if rows == "4,3" else rows
    result = leaves(f"x[{given},6]: r = Reshape(x, [4,3,6]); Reshape({operator.format('r')}, [{given},-1])")
    assert not shuffles(result)


@pytest.mark.parametrize(
    ("text", "left"),
    [
        ("x[N,3,4] y[N,3,4]: Add(T021(x), T021(y))", "Add Transpose"),
        ("x[N,3,4] y[N,4,3]: T021(Add(T021(x), y))", "Add Transpose"),
        ("x[N,3,4] y[3]: T021(Add(T021(x), y))", "Add Reshape"),
        ("x[N,3,4] y[]: T021(Mul(y, T021(x)))", "Mul"),
        ("x[3,4] y[N,4,3]: T021(Add(T10(x), y))", "Add Transpose"),
        ("bool c[N,3,4] x[N,3,4] y[N,3,4]: T021(Where(T021(c), T021(x), T021(y)))", "Where"),
        ("x[N,6] y[N,6]: Add(Reshape(x, [-1,2,3]), Reshape(y, [-1,2,3]))", "Add Reshape"),
        ("x[N,3,4]: v, i = TopK<axis=1>(T021(x), [2]); T021(v); T021(i)", "TopK"),
        ("x[N,3,4]: a, b = Split<axis=1>(T021(x), [1,3]); T021(a); T021(b)", "Split"),
        ("x[2,3,4]: a, b = Split<axis=1>(Reshape(x, [6,4]), [1,3]); Reshape(a, [2,3,1]); Reshape(b, [2,3,3])", "Split"),
        ("x[N,3,4] y[N,3,2]: T021(Concat<axis=1>(T021(x), T021(y)))", "Concat"),
        ("x[N,3,4]: ReduceSum<keepdims=0>(T021(x), [1])", "ReduceSum"),
        ("x[N,3,4]: ReduceSum<keepdims=0>(Reshape(x, [-1,12]), [1])", "ReduceSum"),
        ("x[N,3,4]: Gather<axis=1>(T021(x), 2)", "Gather"),
        ("x[N,3,4]: T102(LayerNormalization(T102(x), W[4]))", "LayerNormalization"),
        ("x[N,3,4,5]: T0132(InstanceNormalization(T0132(x), W[3], B[3]))", "InstanceNormalization"),
        ("x[N,3,4,5]: GlobalAveragePool(T0132(x))", "GlobalAveragePool"),
        ("x[N,3,4]: t = T021(x); T021(Add(Relu(t), Tanh(t)))", "Relu Tanh Add"),
        ("x[N,3,4]: t = T021(x); t; T021(Relu(t))", "Transpose Relu"),
        ("x[N,3,4]: r = Relu(x); Exp(T021(r)); Tanh(T021(r))", "Relu Transpose Exp Tanh"),
    ],
)
def test_several_operands_and_results(text, left):
    leaves(text, left)


@pytest.mark.parametrize(
    "text",
    [
        "x[N,4,6]: Reshape(Softmax(Reshape(x, [-1,6,4])), [-1,4,6])",
        "x[N,4,6]: Reshape(CumSum(Reshape(x, [-1,24]), 1), [-1,4,6])",
        "x[N,4,6]: Reshape(Slice(Reshape(x, [-1,6,4]), [0], [3], [2]), [-1,2,9])",
        "x[N,4,6]: Reshape(Pad(Reshape(x, [-1,3,8]), [0,0,1,0,0,1]), [-1,5,6])",
        "x[N,4,6] y[4]: Reshape(Add(Reshape(x, [-1,6,4]), y), [-1,4,6])",
        "x[N,5,5,3]: T0231(MaxPool<kernel_shape=[2,2]>(T0312(x)))",
        "x[N,5,5,3]: T0231(Conv(T0312(x), W[4,3,3,3]))",
        "x[N,2,2,8]: T0231(DepthToSpace<blocksize=2>(T0312(x)))",
    ],
)
@pytest.mark.parametrize("target", TARGETS)
def test_a_shuffle_stays_where_the_axes_would_not_survive(text, target):
    assert shuffles(leaves(text, target=target)) == 2


def test_softmax_before_opset_13_flattens_and_so_pins_its_axes():
    leaves("x[N,3,4]: T102(Softmax<axis=1>(T102(x)))", "Transpose Softmax Transpose", opset=11)


def test_a_large_shared_constant_is_not_copied():
    result = leaves("x[200,300] y[300,200]: T10(Add(T10(x), W[300,200])); Mul(y, W[300,200])")
    assert sum(len(weight.dims) == 2 for weight in result.graph.initializer) == 1


def test_blocked_quantization_takes_its_scales_along():
    blocks = "<axis=1, block_size=2>"
    text = f"int8 x[4,3]: T10(DequantizeLinear{blocks}(T10(x), W[3,2]))"
    leaves(text, "DequantizeLinear", opset=21)


def test_no_shuffle_comes_between_a_quantizer_and_its_dequantizer():
    result = leaves("x[N,3,4]: Relu(DequantizeLinear(QuantizeLinear(T021(x), 0.1, int8:0), 0.1, int8:0))")
    quantized = next(node.output[0] for node in result.graph.node if node.op_type == "QuantizeLinear")
    assert [node.op_type for node in result.graph.node if quantized in node.input] == ["DequantizeLinear"]
    assert ops(result)["Transpose"] == 1


@pytest.mark.parametrize("sizes", ["1,3,1,1,1", "2,3,1,1,1"])
def test_an_expand_keeps_its_copies_under_a_reshape_that_cuts_across_other_axes(sizes):
    leaves(f"x[1,1,4,2,3]: Reshape(Expand(x, [{sizes}]), [-1,4,3,2])")


def test_a_product_of_an_unknown_element_type_gets_no_zero_bias():
    model = parse("""<ir_version: 4, opset_import: ["" : 9, "com.microsoft" : 1]>
    g (float[8,2] x, float[8,4] w) => (float[2,4] y) <int64[2] shape = {8,2}> {
        a = com.microsoft.QuickGelu(x)
        r = Reshape(a, shape)
        t = Transpose(r)
        y = MatMul(t, w)
    }""")
    assert ops(check(model))["MatMul"] == 1
