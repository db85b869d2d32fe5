"""The forms of ort-cpu, each run on inputs that it was not calibrated on."""

import numpy as np
import onnx
import pytest

from onnxopt.analysis.cost.processors import PROCESSORS
from onnxopt.optimizer import lowering, selection
from onnxopt.targets.ort_cpu import probe
from tests.passes.programs import program
from tests.quantization.models import MLP, kernels, named, noise, normal, quantized, residual, samples
from tests.support import ops, parse

ROWS, IMAGE = (32, 256), (1, 32, 16, 16)
NEW_ROWS, NEW_IMAGES = samples(*ROWS, count=2, first=50), samples(*IMAGE, count=2, first=50)


def test_products_take_their_steps_at_run_time():
    result = quantized(MLP, samples(*ROWS))
    assert ops(result.model) == {"DynamicQuantizeMatMul": 2, "Relu": 1}
    assert result.quantization.contrib_operators == ["DynamicQuantizeMatMul"]
    assert result.quantization.size < 0.28
    louder = {"x": 50 * normal(7, 256)}
    assert noise(MLP, result, [*NEW_ROWS, louder, {"x": normal(0, 256)}]) < 0.04


@pytest.mark.parametrize(
    "product",
    ["Gemm<transB=1>(x, W[128,256], B[128])", "Gemm(x, W[256,128])", "MatMul(x, T10(W[128,256]))"],
)
def test_each_way_to_store_weights(product):
    result = quantized(model := f"x[N,256]: {product}", samples(*ROWS))
    assert sum(result.quantization.forms.values()) == 1
    assert noise(model, result, NEW_ROWS) < 0.03


@pytest.mark.parametrize("norm", ["LayerNormalization(x, gain, B[256])", "Mul(Tanh(x), gain)"])
def test_outliers_move_into_the_weights_through_the_norm(norm):
    gain = np.where(np.arange(256) % 50, 1, 200).astype(np.float32)
    model = program(f"x[N,256]: MatMul({norm}, w)", gain=gain, w=normal(256, 256) / gain[:, None])
    result = quantized(model, samples(*ROWS), passes=[])
    assert ops(result.model).total() == ops(model).total()
    assert noise(model, result, NEW_ROWS) < 0.08


def test_a_norm_that_something_else_reads_keeps_its_values():
    gain = np.where(np.arange(256) % 50, 1, 200).astype(np.float32)
    text = "x[N,256]: n = LayerNormalization(x, gain, B[256]); MatMul(n, w); Neg(n)"
    model = program(text, gain=gain, w=normal(256, 1024) / gain[:, None])
    result = quantized(model, samples(*ROWS))
    assert result.quantization.forms
    assert noise(model, result, NEW_ROWS) < 0.08


def test_one_loud_row_does_not_drown_the_others():
    loudness = np.where(np.arange(32) == 0, 100, 1).astype(np.float32)[:, None]
    feeds = [{"x": feed["x"] * loudness} for feed in samples(32, 512)]
    result = quantized("x[N,512]: MatMul(x, W[512,1024])", feeds, bounds={"cosine": 0.999})
    assert result.quantization.forms == {"int8 by rows": 1}


def test_convolutions_are_one_stretch():
    result = quantized(residual(), samples(*IMAGE))
    counts = ops(result.model)
    assert [counts[op] for op in ("QLinearConv", "QLinearAdd", "QuantizeLinear", "DequantizeLinear")] == [4, 1, 1, 1]
    assert noise(residual(), result, NEW_IMAGES) < 0.06


def test_no_stored_pair_of_codes_can_saturate():
    """The kernels of convolutions add up channels first, and then taps."""
    found = []
    for model, feeds in (MLP, samples(*ROWS)), (residual(), samples(*IMAGE)):
        for tensor in quantized(model, feeds).model.graph.initializer:
            codes = onnx.numpy_helper.to_array(tensor)
            if codes.dtype == np.int8 and codes.ndim > 1:
                codes = codes.transpose(2, 3, 1, 0).reshape(-1, len(codes)) if codes.ndim == 4 else codes
                found.append(abs(codes[::2].astype(int) + codes[1::2]).max())
    assert len(found) == 6
    assert max(found) <= 128


@pytest.mark.parametrize(
    "between",
    [
        "HardSwish(a)",
        "Mul(a, Sigmoid(a))",
        "Clip(a, 0.0, 2.0)",
        "Clip(a, -1.0, 1.0)",
        "LeakyRelu<alpha=0.1>(a)",
        "Tanh(a)",
        "Mul(a, HardSigmoid(Conv(GlobalAveragePool(a), k3)))",
        "Conv<group=64, pads=[1,1,1,1]>(Relu(a), k2)",
        "Conv<group=64, dilations=[2,2], strides=[2,2]>(Relu(a), k2)",
        "Concat<axis=2>(a, Sigmoid(a))",
        'Resize<mode="nearest">(a, , [1.0,1.0,2.0,2.0])',
        "Add(a, GlobalAveragePool(a))",
        "Relu(Add(a, Sin(a)))",
    ],
)
def test_what_stands_between_convolutions(between):
    weights = kernels((64, 32, 3, 3), (64, 64, 3, 3), (64, 1, 3, 3), (64, 64, 1, 1))
    model = program(f"x[1,32,16,16]: a = Conv<pads=[1,1,1,1]>(x, k0); Conv({between}, k1)", **weights)
    result = quantized(model, samples(*IMAGE))
    assert ops(result.model)["QLinearConv"] >= 2
    assert noise(model, result, NEW_IMAGES) < 0.07


def test_a_convolution_of_one_pixel_is_a_product():
    model = program("x[N,256,1,1]: Conv(x, k0, B[512])", **kernels((512, 256, 1, 1)))
    result = quantized(model, samples(4, 256, 1, 1), passes=[])
    assert "QLinearConv" not in ops(result.model)
    assert 0 < noise(model, result, samples(3, 256, 1, 1, count=1, first=50)) < 0.03


@pytest.mark.parametrize("tokens", [1, 32])
def test_a_table_that_is_the_head_too_is_stored_once(tokens):
    text = "int64 x[1,N]: t = Identity(E[1024,128]); MatMul(Tanh(Gather(t, x)), T10(t))"
    feeds = [{"x": np.random.default_rng(seed).integers(-1024, 1024, (1, tokens))} for seed in range(18)]
    result = quantized(text, feeds[:16])
    assert result.quantization.size < 0.3
    assert noise(text, result, feeds[16:]) < 0.04


def test_a_table_has_a_step_for_each_row():
    table = normal(1024, 128) * np.logspace(-3, 3, 1024, dtype=np.float32)[:, None]
    model = program("int64 x[N]: MatMul(LayerNormalization<epsilon=0.0>(Gather(t, x), G[128]), W[128,512])", t=table)
    feeds = [{"x": np.random.default_rng(seed).integers(0, 1024, 32)} for seed in range(17)]
    result = quantized(model, feeds[:16])
    assert result.quantization.forms["int8 table"] == 1
    assert noise(model, result, feeds[16:]) < 0.04


def test_a_model_in_fp16():
    table, weights = normal(1024, 128).astype(np.float16), normal(128, 512, seed=1).astype(np.float16) / 10
    model = program("int64 x[N]: Cast<to=1>(Tanh(MatMul(Gather(t, x), w)))", t=table, w=weights)
    feeds = [{"x": np.random.default_rng(seed).integers(0, 1024, 32)} for seed in range(17)]
    result = quantized(model, feeds[:16])
    assert result.quantization.forms == {"int8": 1, "int8 table": 1}
    assert noise(model, result, feeds[16:]) < 0.04


def test_a_fused_operator_gives_up_its_product():
    model = parse("""<ir_version: 10, opset_import: ["" : 18, "com.microsoft" : 1]>
        g (float[1,N,256] x) => (float[1,N,256] y) <float[256,768] w = ?, float[768] b = ?>
        { y = com.microsoft.Attention <num_heads = 4> (x, w, b) }""")
    result = quantized(model, samples(1, 32, 256))
    assert result.quantization.size < 0.3
    assert noise(model, result, samples(1, 20, 256, count=1, first=50)) < 0.05


def test_four_bits_give_way_to_eight_where_they_are_too_few():
    model = "x[1,256]: Add(MatMul(x, U[256,256]), MatMul(Mul(Sin(x), 0.02), V[256,256]))"
    result = quantized(model, samples(1, 256), "int4", bounds={"cosine": 0.999})
    bits = sorted(name.split()[0] for name in result.quantization.forms)
    assert bits == ["int4", "int8"]
    assert noise(model, result, samples(1, 256, count=2, first=50)) < 0.05


@pytest.mark.parametrize(("is_slower", "form"), [(True, "int8"), (False, "int4")])
def test_four_bits_stay_only_if_they_are_timed_faster(is_slower, form, monkeypatch):
    timed = []

    def timer(job, model, other):
        timed.extend(ops(onnx.load(file))["MatMulNBits"] for file in (model, other))
        return is_slower

    monkeypatch.setattr(lowering, "_is_slower", timer)
    monkeypatch.setattr(probe, "host_rates", lambda workspace: PROCESSORS["avx512"])
    monkeypatch.setattr(selection, "_obstacle", lambda *arguments: "the test times nothing")
    result = quantized("x[1,512]: MatMul(x, W[512,512])", samples(1, 512), "int4", max_error=0.5, processor=None)
    assert [name.split()[0] for name in result.quantization.forms] == [form]
    assert timed == [1, 0]


def lstm(directions=1, lengths="", outputs="y, h, c"):
    direction = "bidirectional" if directions == 2 else "forward"
    return parse(f"""g (float[T,N,96] x, int32[N] lengths) => (float[{directions},N,128] z)
        <float[{directions},512,96] w = ?, float[{directions},512,128] r = ?, float[{directions},1024] b = ?> {{
        {outputs} = LSTM<hidden_size=128, direction="{direction}">(x, w, r, b, {lengths or '""'})
        z = Neg(h) }}""")


def sequences(steps, count, first=0):
    return [
        feed | {"lengths": np.array([steps, 1], np.int32)} for feed in samples(steps, 2, 96, count=count, first=first)
    ]


@pytest.mark.parametrize(("directions", "outputs"), [(1, "y, h, c"), (2, '"", h')])
def test_an_lstm(directions, outputs):
    result = quantized(model := lstm(directions, outputs=outputs), sequences(20, 16))
    assert result.quantization.forms == {"int8 recurrence": 1}
    assert result.quantization.size < 0.3
    assert 0 < noise(model, result, sequences(50, 1, first=50) + sequences(1, 1, first=51)) < 0.05


def test_an_lstm_that_misses_the_bound_stays_in_fp32():
    result = quantized(lstm(), sequences(20, 16), max_error=1e-5)
    assert [kept.reason for kept in result.quantization.wide] == ["the error would be too large otherwise"]


def test_an_lstm_whose_padding_may_hold_anything_stays_in_fp32():
    assert quantized(lstm(lengths="lengths"), sequences(20, 16)).quantization.abandoned


ATTENTION = "x[1,2,N,128]: q = Tanh(x); k = T0132(Sin(x)); MatMul(Softmax(MatMul(Mul(q, 0.1), k)), x)"


@pytest.fixture
def vnni(monkeypatch):
    monkeypatch.setitem(PROCESSORS, "avx512", PROCESSORS["avx512"]._replace(saturates=False))


@pytest.mark.parametrize("passes", [[], None])
def test_long_attention_has_its_scores_in_eight_bits(passes, vnni):
    result = quantized(ATTENTION, samples(1, 2, 600, 128, count=4), passes=passes)
    assert list(result.quantization.forms) == ["int8 attention scores"]
    odd = [{"x": normal(1, 2, 1, 128)}, {"x": np.zeros((1, 2, 3, 128), np.float32)}, {"x": normal(1, 2, 0, 128)}]
    assert 0 < noise(ATTENTION, result, [*samples(1, 2, 300, 128, count=1, first=50), *odd]) < 0.03


def test_short_attention_stays_in_fp32(vnni):
    assert quantized(ATTENTION, samples(1, 2, 32, 128)).quantization.abandoned == "no node would gain by it"


def test_products_keep_their_weights_on_the_right():
    """In fp32, one product with its weights on the left would spare both transposes."""
    model = "x[256,48]: T10(MatMul(T10(x), W[256,256]))"
    assert sum(quantized(model, samples(256, 48)).quantization.forms.values()) == 1


PASSENGERS = {
    "recurrence": ("Squeeze(GRU<hidden_size=8>(Unsqueeze(h, [1]), I[1,24,256], R[1,24,8]))", "GRU"),
    "quantized": ("MatMul(DequantizeLinear(QuantizeLinear(h, 0.05), 0.05), DequantizeLinear(q, 0.01))", "MatMul"),
}


@pytest.mark.parametrize("passenger", PASSENGERS)
def test_what_has_no_form_passes_through(passenger):
    expression, op = PASSENGERS[passenger]
    codes = np.random.default_rng(0).integers(-60, 60, (256, 64), np.int8)
    model = program(f"x[N,256]: h = MatMul(x, W[256,256]); {expression}", q=codes)
    result = quantized(model, samples(*ROWS))
    assert (sum(result.quantization.forms.values()), ops(result.model)[op]) == (1, 1)
    assert noise(model, result, NEW_ROWS) < 0.1


def test_an_operator_that_only_the_runtime_knows():
    model = parse("""<ir_version: 10, opset_import: ["" : 18, "com.microsoft" : 1]>
        g (float[N,256] x) => (float[N,256] y) <float[256,256] u = ?, float[256,256] v = ?>
        { h = MatMul(x, u) t = com.microsoft.Trilu(h) y = MatMul(t, v) }""")
    result = quantized(named(model), samples(*ROWS))
    assert ops(result.model)["Trilu"] == 1
    assert 0 < noise(model, result, NEW_ROWS) < 0.04


def test_a_quantized_result_can_be_given_again():
    once = quantized(MLP, samples(*ROWS))
    twice = quantized(once.model, samples(*ROWS))
    assert twice.quantization.abandoned == "no node would gain by it"
    assert noise(once.model, twice, NEW_ROWS) == 0
