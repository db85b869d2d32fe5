import numpy as np
import onnx
import pytest

import onnxopt
from tests.support import assert_same, check, feeds, ops, optimized, parse, session
from tests.tensorrt_support import blockers, needs_rtx

KEEP_NONZERO = ("trt-selections",)
UNEVEN = """g (float[N,T] x) => (float[M] y) <int64 one = {1}, int64[1] last = {1}, int64[1] flat = {-1}> {
    s = Shape(x)
    t = Gather(s, one)
    c = Equal(t, one)
    u = If(c) <then_branch = a () => (float[N] p) { p = Squeeze(x, last) },
               else_branch = b () => (float[N,T] q) { q = Neg(x) }>
    e = Exp(u)
    f = Reshape(e, flat)
    y = Tanh(f)
}"""
MASKED = """g (float[N,T,3] table) => (float[N,T] y)
<float zero = {0}, float two = {2}, int64[1] last = {1}, int64[1] first = {0}, int64 o = {0}, int64 i = {1},
 int64[2] column = {-1,1}> {
    x = Gather<axis=2>(table, o)
    mask = Greater(x, zero)
    found = NonZero(mask)
    at = Transpose(found)
    xs = GatherND(x, at)
    rows = GatherND(table, at)
    BODY
    y = ScatterND(x, at, updates)
}"""
LOOKUP = """weights = Softmax(rows) squashed = Tanh(xs) lifted = Mul(squashed, two)
    negative = Min(xs, zero) far = Mul(negative, two) farther = Mul(far, far) sum = Add(lifted, farther)
    bin = Cast<to=7>(sum) bins = Unsqueeze(bin, last) picked = GatherElements<axis=1>(weights, bins)
    root = Sqrt(xs) value = Squeeze(picked, last) updates = Add(value, root)"""
SET_COLUMN = """size = Shape(xs) count = Gather(size, o) r = Range(o, count, i) own = Reshape(r, column)
    shape = Shape(own) zeros = Expand(o, shape) index = Concat<axis=1>(own, zeros)
    changed = ScatterND(rows, index, xs) updates = ReduceSum<keepdims=0>(changed, last)"""
DYNAMIC = """g (float[N,3] x) => (float[N,2] y)
<TYPE[3,2] w = {1,2,100,4,5,127}, TYPE[2] wz = {3,0}, float[2] ws = {0.1,0.2}> {
    q, s, z = DynamicQuantizeLinear(x)
    m = MatMulInteger(q, w, z, wz)
    f = Cast<to=1>(m)
    both = Mul(s, ws)
    y = Mul(f, both)
}"""
NARROW = """g (float[N] x) => (float[N] y) <float k = {20}, TYPE[1] c = {201}, int64[1] zero = {0}> {
    a = Abs(x) b = Mul(a, k) n = Cast<to=CODE>(b)
    m = Mul(n, c) p = Mul(m, m) d = Sub(n, p) u = Unsqueeze(d, zero) t = Transpose(u) h = Div(t, c)
    f = Cast<to=1>(h) y = ReduceSum<keepdims=0>(f, one)
}""".replace("int64[1] zero", "int64[1] one = {1}, int64[1] zero")
CONV = """g (float[1,2,T] x) => (float[1,4,T] y) <float[4,2,3] w = ?, float[4] b = ?> {
    c = Conv<pads=[1,1]>(x, w, b) s = Shape(c) z = ConstantOfShape<value=float[1]{0.5}>(s) a = Add(c, z) y = Tanh(a)
}"""


def recurrent(op="LSTM", attrs="", directions=1, steps=3, states=True):
    width, initial = 4 * {"LSTM": 4, "GRU": 3, "RNN": 1}[op], ", b, , h" + ", h" * (op == "LSTM")
    return f"""g (float[{steps},N,5] x, float[{directions},N,4] h, float[{steps},{directions},N,4] other, float t)
    => (float[{steps},{directions},N,4] y, float[{directions},N,4] z)
    <float[{directions},{width},5] w = ?, float[{directions},{width},4] r = ?, float[{directions},{2 * width}] b = ?,
     float limit = {{100}}> {{
        c = Less(t, limit)
        y, z = If(c) <
            then_branch = a () => (p, q) {{ p, q = {op}<hidden_size=4{attrs}>(x, w, r{initial if states else ""}) }},
            else_branch = b () => (u, v) {{ u = Neg(other) v = Neg(h) }}>
    }}"""


def legalized(text, opset=18):
    """The model for TensorRT, which computes the same, and has lost the blockers that it had."""
    result = check(model := parse(text, opset), target="tensorrt")
    assert blockers(model)
    assert not blockers(result)
    return result


def test_uneven_branches_take_in_what_follows_until_their_ranks_agree():
    result = legalized(UNEVEN)
    assert [node.op_type for node in result.graph.node][-2:] == ["If", "Tanh"]
    assert ops(result)["Exp"] == 2


def test_branches_whose_ranks_never_agree_stay():
    model = parse(UNEVEN.replace("f = Reshape(e, flat)", "f = Neg(e)").replace("float[M] y", "float[] y"))
    assert_same(model, result := optimized(model, target="tensorrt"))
    assert [blocker.op for blocker in blockers(result)] == ["If"]


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"states": False},
        {"attrs": ', direction="bidirectional"', "directions": 2},
        {"op": "GRU"},
        {"op": "GRU", "attrs": ', linear_before_reset=1, direction="reverse"'},
        {"op": "RNN", "steps": 1},
    ],
)
def test_a_short_recurrence_in_an_if_is_unrolled(arguments):
    legalized(recurrent(**arguments))


@pytest.mark.parametrize("arguments", [{"steps": 33}, {"steps": "T"}, {"attrs": ", clip=0.1"}])
def test_other_recurrences_stay(arguments):
    assert ops(check(recurrent(**arguments), target="tensorrt"))["LSTM"] == 1


@pytest.mark.parametrize("body", ["updates = Log(xs)", LOOKUP, SET_COLUMN], ids=["elementwise", "lookup", "column"])
def test_masked_assignment_becomes_where(body):
    """Rows that are left out give NaN in the first case, and an index beyond the table in the second."""
    assert not ops(legalized(MASKED.replace("BODY", body))).keys() & {"NonZero", "GatherND"}


@pytest.mark.parametrize(
    "body",
    [
        "updates = Softmax(xs)",
        "updates = CumSum(xs, o)",
        "total = ReduceSum(xs) updates = Add(xs, total)",
        "n = Size(xs) f = Cast<to=1>(n) updates = Add(xs, f)",
        "n = Size(xs) r = Range(o, n, i) updates = Cast<to=1>(r)",
        "ats = Cast<to=1>(at) updates = ReduceSum<keepdims=0>(ats, last)",
        "m = Constant<value_ints=[-1]>() e = Constant<value_ints=[-9999999999]>() updates = Slice(xs, m, e, first, m)",
        SET_COLUMN.replace("Concat<axis=1>(own, zeros)", "Concat<axis=1>(zeros, zeros)"),
    ],
)
def test_rows_that_meet_or_are_counted_keep_their_nonzero(body):
    assert ops(optimized(parse(MASKED.replace("BODY", body)), target="tensorrt", skip=KEEP_NONZERO))["NonZero"] == 1


def test_selected_rows_that_are_an_output_keep_their_nonzero():
    model = MASKED.replace("BODY", "updates = Neg(xs)").replace("(float[N,T] y)", "(float[N,T] y, float[K] updates)")
    assert ops(check(model, target="tensorrt", skip=KEEP_NONZERO))["NonZero"] == 1


@pytest.mark.parametrize("opset", [11, 18])
@pytest.mark.parametrize("kind", ["int8", "uint8"])
def test_dynamic_quantization_is_bit_identical(kind, opset):
    model = parse(DYNAMIC.replace("TYPE", kind), opset)
    before, after = session(model), session(legalized(DYNAMIC.replace("TYPE", kind), opset))
    for feed in (*feeds(model), {"x": np.zeros((1, 3), "f")}, {"x": np.full((2, 3), -2, "f")}):
        np.testing.assert_array_equal(after.run(None, feed), before.run(None, feed))


def test_dynamic_quantization_warns_of_its_cost():
    (warning,) = onnxopt.optimize(parse(DYNAMIC.replace("TYPE", "int8")), target="tensorrt", verify=False).warnings
    assert "build from the float model" in warning


def test_integer_convolution():
    legalized("""g (float[1,1,4,T] x) => (int32[1,2,A,B] y) <uint8[2,1,1,1] w = {7,250}, uint8 wz = {128}> {
        q, s, z = DynamicQuantizeLinear(x) y = ConvInteger<pads=[1,1,1,1]>(q, w, z, wz)
    }""")


@pytest.mark.parametrize("kind", ["int8", "uint8"])
def test_asymmetric_quantization_by_channel(kind):
    legalized(f"""g (float[N,2,T] x) => (float[N,2,T] y) <float[2] s = {{0.004,0.1}}, {kind}[2] z = {{5,100}}> {{
        q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z)
    }}""")


@pytest.mark.parametrize("kind", ["int8", "uint8"])
def test_moves_between_quantizers_are_done_in_floats(kind):
    legalized(f"""g (float[N,2,3] x, int64[T] i) => (float[6,N] y, float[T,2] e)
    <float s = {{0.02}}, {kind} z = {{5}}, int64[2] to = {{6,-1}}, {kind}[2,2] table = {{1,2,100,127}}> {{
        q = QuantizeLinear(x, s, z) t = Transpose(q) r = Reshape(t, to) y = DequantizeLinear(r, s, z)
        rows = Gather(table, i) e = DequantizeLinear(rows, s, z)
    }}""")


def test_symmetric_quantization_stays():
    model = """g (float[N] x) => (float[N] y) <float s = {0.1}, int8 z = {0}> {
        q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z)
    }"""
    check(model, "QuantizeLinear DequantizeLinear", target="tensorrt")


def narrow(kind):
    return NARROW.replace("TYPE", kind).replace("CODE", str(onnx.TensorProto.DataType.Value(kind.upper())))


@pytest.mark.parametrize("kind", ["uint8", "int16", "uint16", "uint32"])
def test_narrow_integers_still_wrap_around(kind):
    legalized(narrow(kind))


def test_unread_optional_results_go():
    model = "g (float[N,4] x) => (float[N,4] y) <float[4] s = ?> { y, mean, deviation = LayerNormalization(x, s) }"
    legalized(model)
    assert blockers(check(model.replace("(float[N,4] y)", "(float[N,4] y, float[N,1] mean)"), target="tensorrt"))


def test_a_fill_after_a_convolution_goes_into_its_bias():
    assert not ops(check(CONV, target="tensorrt")).keys() & {"Add", "ConstantOfShape"}


def test_a_fill_that_broadcasts_stays():
    model = "g (float[1] x, int64[1] n) => (float[N] y) { z = ConstantOfShape(n) y = Add(x, z) }"
    check(model, "ConstantOfShape Add", target="tensorrt", skip=("broadcasts",))


@pytest.mark.parametrize("model", [MASKED.replace("BODY", LOOKUP), recurrent(), DYNAMIC.replace("TYPE", "int8")])
def test_other_targets_leave_it_all(model):
    assert len(blockers(optimized(parse(model)))) == len(blockers(model))


@needs_rtx
@pytest.mark.parametrize(
    "text",
    [UNEVEN, recurrent(), MASKED.replace("BODY", LOOKUP), DYNAMIC.replace("TYPE", "uint8"), narrow("uint16"), CONV],
    ids=["ranks", "recurrent", "mask", "quantized", "integers", "fill"],
)
def test_the_result_builds(text):
    model = optimized(parse(text), target="tensorrt")
    symbols = {dim.dim_param for value in model.graph.input for dim in value.type.tensor_type.shape.dim} - {""}
    result = onnxopt.build(model, dims=dict.fromkeys(symbols, (1, 3, 8)))
    assert result.built, result.error
