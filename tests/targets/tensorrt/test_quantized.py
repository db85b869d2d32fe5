"""Quantized models compute the same integers after the rewrite, and their products stay in eight bits."""

import numpy as np
import onnx
import pytest

import onnxopt
from tests.support import SIZES, check, nodes, ops, optimized, parse, session
from tests.tensorrt_support import blockers, needs_rtx

PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
EMPTY = (0, 2, 3)


def stored(name, kind, shape, zero, axis=None):
    """The constants of a DequantizeLinear, and the node. Scales are powers of 2, so that no sum is rounded."""
    rng, limits = np.random.default_rng(0), np.iinfo(kind)
    low, high = (-3000, 3000) if kind == "int32" else (limits.min, limits.max + 1)
    count = 1 if axis is None else shape[axis]
    dims, attrs = ("", "") if axis is None else (f"[{count}]", f"<axis={axis}>")
    constants = [
        f"{kind}{list(shape)} {name}_q = {{{listed(rng.integers(low, high, shape))}}}",
        f"float{dims} {name}_s = {{{listed(2.0 ** -rng.integers(6, 9, count))}}}",
        f"{kind}{dims} {name}_z = {{{listed(zero + np.arange(count) * bool(zero))}}}",
    ]
    return ", ".join(constants), f"{name} = DequantizeLinear{attrs}({name}_q, {name}_s, {name}_z)"


def listed(array):
    return ",".join(map(str, array.flat))


def pair(source, name, kind, zero):
    constants = f"float {name}_s = {{0.015625}}, {kind} {name}_z = {{{zero}}}"
    given = f"{name}_s, {name}_z"
    return constants, f"{name}_q = QuantizeLinear({source}, {given}) {name} = DequantizeLinear({name}_q, {given})"


def model(shape, *parts, rank=None, opset=18):
    """A part is some nodes, or their constants and the nodes."""
    constants = ", ".join(part[0] for part in parts if isinstance(part, tuple))
    body = " ".join(part if isinstance(part, str) else part[1] for part in parts)
    result = ",".join("?" * (rank or len(shape.split(","))))
    return parse(f"g (float[{shape}] x) => (float[{result}] y) <{constants}> {{ {body} }}", opset)


def conv(attrs, weights, activation=("uint8", 101), shape="N,4,H,7", op="Conv", opset=18):
    filters = stored("w", *weights)
    bias = stored("b", "int32", weights[1][:1] if op == "Conv" else weights[1][1:2], 0)
    return model(shape, pair("x", "a", *activation), filters, bias, f"y = {op}{attrs}(a, w, b)", opset=opset)


def dense(body, weights, activation=("int8", -37), shape="N,T,8", **options):
    return model(shape, pair("x", "a", *activation), stored("w", *weights), body, **options)


PADDED = "<pads=[1,1,2,0]>"
FLOAT_WEIGHTS = "float[5,8] f = ?, float[5] s = {0.0078125,0.015625,0.0078125,0.25,0.5}, int8[5] z = {0,0,0,0,0}"
TRAINED = "q = QuantizeLinear<axis=0>(f, s, z) d = DequantizeLinear<axis=0>(q, s, z) w = Transpose(d) y = MatMul(a, w)"
POOLED = """
    q = QuantizeLinear(x, s, z) p = MaxPool<kernel_shape=[2,2], pads=[1,1,0,0]>(q) c = Concat<axis=2>(q, p)
    size = Shape(c) r = Reshape(c, size) a = DequantizeLinear(r, s, z) y = Conv<pads=[1,1,1,1]>(a, w)"""


def pooled(kind, zero):
    constants = f"float s = {{0.015625}}, {kind} z = {{{zero}}}"
    return model("N,4,H,7", stored("w", "int8", (3, 4, 3, 3), 0), (constants, POOLED))


IN_EIGHT_BITS = {
    "padded": conv(PADDED, ("int8", (6, 4, 3, 3), 0)),
    "after a relu": conv("<pads=[1,1,1,1], strides=[2,1]>", ("int8", (6, 4, 3, 3), 0, 0), ("uint8", 0)),
    "centred bytes": conv(PADDED, ("int8", (6, 4, 3, 3), 0), ("uint8", 128)),
    "same padding": conv('<auto_pad="SAME_LOWER">', ("int8", (6, 4, 2), 0), ("int8", 5), "N,4,T", opset=11),
    "asymmetric filters": conv(PADDED, ("uint8", (6, 4, 3, 3), 90, 0)),
    "asymmetric groups": conv("<group=2, dilations=[1,2]>", ("uint8", (6, 2, 1, 3), 90), ("int8", 0)),
    "asymmetric depthwise": conv("<group=4, pads=[1,1,1,1]>", ("int8", (4, 1, 3, 3), -9)),
    "symmetric": conv(PADDED, ("int8", (6, 4, 3, 3), 0, 0), ("int8", 0)),
    "matmul": dense("y = MatMul(a, w)", ("int8", (8, 5), 0, 1)),
    "asymmetric matmul": dense("y = MatMul(a, w)", ("uint8", (8, 5), 140, 1)),
    "weights on the left": dense("y = MatMul(w, a)", ("uint8", (5, 8), 99, 0), shape="N,8,T"),
    "two activations": model(
        "N,T,8", pair("x", "a", "uint8", 7), pair("x", "b", "int8", 30),
        "t = Transpose<perm=[0,2,1]>(b) y = MatMul(a, t)",
    ),
    "gemm": dense(
        ("float[5] c = ?", "y = Gemm<transA=1, transB=1, alpha=0.5, beta=2.0>(a, w, c)"),
        ("uint8", (5, 8), 120, 0), shape="8,N",
    ),
    "trained weights": model("N,8", pair("x", "a", "uint8", 3), (FLOAT_WEIGHTS, TRAINED)),
    "pooled bytes": pooled("uint8", 9),
    "pooled symmetric": pooled("int8", 0),
}  # fmt: skip
IN_FLOATS = {
    "scales along the sum": dense("y = MatMul(a, w)", ("int8", (8, 5), 0, 0)),
    "a vector": dense("y = MatMul(a, w)", ("int8", (8,), 2), rank=2),
    "padding that varies": conv('<auto_pad="SAME_UPPER", strides=[2,2]>', ("int8", (6, 4, 3, 3), 0)),
    "transposed": conv("<strides=[2,2]>", ("int8", (4, 6, 3, 3), 0), op="ConvTranspose"),
    "sixteen bits": dense("y = MatMul(a, w)", ("int8", (8, 5), 0), ("uint16", 30000), opset=21),
}


def products_in_int8(result):
    """The products whose operands both come from a DequantizeLinear, or from its transpose."""
    makers = {name: node for node in nodes(result.graph) for name in node.output}

    def is_dequantized(name):
        maker = makers.get(name, onnx.NodeProto())
        return is_dequantized(maker.input[0]) if maker.op_type == "Transpose" else maker.op_type == "DequantizeLinear"

    return sum(node.op_type in PRODUCTS and all(map(is_dequantized, node.input[:2])) for node in nodes(result.graph))


def legalized(original, builder, sizes=SIZES):
    result = check(original, at=sizes, target="tensorrt")
    assert not blockers(result)
    assert builder.refusal(result) is None
    return result


@pytest.mark.parametrize("name", IN_EIGHT_BITS)
def test_the_product_stays_in_eight_bits(name, builder):
    result = legalized(IN_EIGHT_BITS[name], builder, [*SIZES, EMPTY] if "matmul" in name else SIZES)
    assert products_in_int8(result) == 1
    assert onnx.TensorProto.UINT8 not in {tensor.data_type for tensor in result.graph.initializer}


@pytest.mark.parametrize("name", IN_FLOATS)
def test_a_product_with_no_such_form_builds_in_floats(name, builder):
    assert products_in_int8(legalized(IN_FLOATS[name], builder)) == 0


def test_onnx_runtime_does_not_quantize_an_activation_again_that_became_floats():
    original = parse("""g (uint8[2,8] x) => (float[2,5] y)
    <float s = {0.125}, uint8 z = {2}, float[8,5] f = ?, float t = {0.0078125}, int8 zero = {0}> {
        a = DequantizeLinear(x, s, z) q = QuantizeLinear(f, t, zero) w = DequantizeLinear(q, t, zero) y = MatMul(a, w)
    }""", 10)  # fmt: skip
    feed = {"x": np.arange(0, 256, 16, dtype=np.uint8).reshape(2, 8)}
    result = optimized(original, target="tensorrt")
    np.testing.assert_allclose(session(result, fused=True).run(None, feed), session(original).run(None, feed), 1e-5)


def test_a_symmetric_model_only_loses_its_integer_bias():
    check(IN_EIGHT_BITS["symmetric"], "QuantizeLinear DequantizeLinear DequantizeLinear Conv", target="tensorrt")


def test_a_second_run_finds_nothing_around_a_requantized_product():
    original = dense("y = Gemm<transB=1>(a, w)", ("uint8", (5, 8), 120), ("int8", 0), shape="N,8")
    result = check(original, target="tensorrt")
    assert products_in_int8(result) == 1
    assert ops(optimized(result, target="tensorrt")) == ops(result)


def test_ties_round_as_before_with_an_odd_zero_point():
    original = dense(("float k = {128}", "y = MatMul(a, w)"), ("int8", (8, 5), 0))
    halves = parse("g () => () { u = Mul(x, k) r = Round(u) ties = Div(r, k) }").graph.node
    original.graph.node[0].input[0] = "ties"
    for node in reversed(halves):
        original.graph.node.insert(0, node)
    assert products_in_int8(check(original, target="tensorrt")) == 1


DYNAMIC = """<ir_version: 8, opset_import: ["" : 11, "com.microsoft" : 1]>
g (float[N,T,3] x) => (float[N,T,2] y)
<uint8[3,2] w = {1,2,100,4,5,250}, uint8[2] z = {3,130}, float[2] s = {0.1,0.2}> {
    y = com.microsoft.DynamicQuantizeMatMul(x, w, s, z)
}"""


def test_a_dynamically_quantized_product_stays_in_eight_bits(builder):
    assert products_in_int8(legalized(parse(DYNAMIC), builder)) == 1


@needs_rtx
def test_the_engine_multiplies_in_eight_bits():
    result = optimized(dense("y = MatMul(a, w)", ("uint8", (64, 64), 140, 1), shape="32,64"), target="tensorrt")
    (product,) = (kernel for kernel in onnxopt.build(result).layers if kernel.kind == "gemm")
    assert product.activation_bytes == 32 * 64 * (1 + 4)  # it reads int8, and writes fp32


@pytest.mark.parametrize("target", ["portable", "ort-cpu"])
def test_other_targets_keep_the_quantized_operators(target):
    check(DYNAMIC, "DynamicQuantizeMatMul", target=target)
    assert ops(check(IN_EIGHT_BITS["padded"], target=target)) == ops(IN_EIGHT_BITS["padded"])


def test_no_transpose_moves_below_a_quantizer_whose_result_leaves_the_model():
    model = parse("""g (float[4,2,4] x) => (int8[4,2,4] y) <float s = {0.1}, int8 z = {0}>
        { t = Transpose<perm=[2,1,0]>(x) y = QuantizeLinear(t, s, z) }""")
    assert [node.op_type for node in optimized(model, target="tensorrt").graph.node] == ["Transpose", "QuantizeLinear"]


def test_a_quantizer_still_stops_a_nan():
    result = optimized(model("N,4", pair("x", "y", "uint8", 3)), target="tensorrt")
    assert not ops(result)["QuantizeLinear"]
    assert np.isfinite(session(result).run(None, {"x": np.float32([[np.nan, 0, 1, 2]])})[0]).all()
