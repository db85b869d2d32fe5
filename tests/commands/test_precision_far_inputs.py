"""Sums of any length, large means and rows that are masked entirely, none of which the example inputs show.

Each model is converted with no run. It is then judged with every 16-bit value rounded, and as ONNX Runtime runs it.
"""

import numpy as np
import onnx
import pytest

from onnxopt.analysis.shapes import Shapes
from onnxopt.graph import from_proto, to_proto
from onnxopt.precision.half import policy, recast
from onnxopt.precision.half.formats import FORMATS
from tests.passes.programs import program
from tests.support import parse, session


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


MEAN, DEVIATION = np.float32([37.77, -122.42, 2015, 3, 0.5, 0, 0, 0]), np.float32([0.03, 0.03, 4, 1, 1e-3, 1, 1, 1])
WEIGHTS = normal(8, 8, seed=1) / 3
CONSTANTS = {
    "eye": np.eye(8, dtype=np.float32),
    "w": WEIGHTS,
    "mean": MEAN,
    "deviation": DEVIATION,
    "variance": DEVIATION**2,
    "gain": 1 / DEVIATION,
    "offset": -MEAN / DEVIATION,
    "folded": WEIGHTS / DEVIATION[:, None],
    "bias": -MEAN / DEVIATION @ WEIGHTS,
    "kernel": (WEIGHTS / DEVIATION[:, None]).T[..., None],
    "ones": np.ones(8, np.float32),
    "zeros": np.zeros(8, np.float32),
    "triangle": np.tri(16, dtype=bool),
}


def converted(model, precision="fp16", simulated=False, blindly=False):
    """The model in 16 bits, and the operators that compute in them."""
    Shapes(editable := from_proto(model))
    rules = policy.assess(editable, to := FORMATS[precision], {})
    low = [node for node in editable.graph.walk() if blindly or node in rules.candidates]
    recast.convert(editable, low, {} if blindly else rules.masks, to, interface=False)
    if simulated:
        recast.simulate(editable, to)
    onnx.checker.check_model(result := to_proto(editable), full_check=True)
    return result, [node.op for node in low]


def error(model, feed, **options):
    expected, actual = (session(each).run(None, feed)[0] for each in (model, converted(model, **options)[0]))
    return np.nan_to_num(np.abs(actual - expected).max() / np.abs(expected).max(), nan=np.inf)


LONG = {"x": np.abs(normal(100_000, 8)) + 1}
STREAM = {"x": normal(2, 8) + 3, "n": np.full((2, 1), 30_000)}
ROWS = "Cast<to=1>(Gather(Shape(x), 0))"
GROWING = {
    "sum": ("ReduceSum(h, [0])", "", LONG),
    "sum before a head": ("MatMul(Relu(MatMul(ReduceSum(h, [0]), w)), w)", "", LONG),
    "area": ("Mul(ReduceSum(Cast<to=1>(Greater(h, 0.0)), [0]), 0.25)", "", LONG),
    "L1 norm": ("ReduceL1(h, [0])", "", LONG),
    "running sum": ("CumSum(h, 0)", "", LONG),
    "Gram matrix": (f"Div(MatMul(T10(h), h), {ROWS})", "", LONG),
    "Gram matrix by Gemm": ("Gemm<transA=1>(h, h)", "", LONG),
    "Gram matrix by Einsum": ('Einsum<equation="ni,nj->ij">(h, h)', "", LONG),
    "linear attention": ("Div(MatMul(h, MatMul(T10(h), h)), MatMul(h, T10(ReduceSum(h, [0]))))", "", LONG),
    "attention over channels": ("Softmax(MatMul(T10(h), h))", "", LONG),
    "soft assignment": ("MatMul(T10(Softmax(h)), Mul(h, 8.0))", "", LONG),
    "mean times a size": (f"Mul(ReduceMean(h, [0]), {ROWS})", "", LONG),
    "state times a count": ("Div(Mul(h, Cast<to=1>(n)), Cast<to=1>(Add(n, 1)))", "int64 n[N,1]", STREAM),
    "a count in floats": (
        "Div(Mul(h, n), Add(n, 1.0))",
        "n[N,1]",
        STREAM | {"n": np.float32(STREAM["n"])},
    ),
    "a sum from earlier runs": (
        "Div(Add(s, h), Cast<to=1>(n))",
        "int64 n[N,1] s[N,8]",
        STREAM | {"s": np.full((2, 8), 9e4, np.float32)},
    ),
    "a state that accumulates": ("Add(s, h)", "s[N,8]", {"x": STREAM["x"], "s": np.full((2, 8), 9e4, np.float32)}),
}


@pytest.mark.parametrize(("body", "inputs", "feed"), GROWING.values(), ids=GROWING)
def test_what_grows_does_not_overflow(body, inputs, feed):
    model = program(f"x[N,8] {inputs}: h = MatMul(x, eye); {body}", **CONSTANTS)
    assert error(model, feed, simulated=True) < 0.01 < error(model, feed, simulated=True, blindly=True)
    assert "MatMul" in converted(model)[1]


def test_a_loop_that_accumulates_does_so_in_fp32():
    model = parse("""g (float[8] x, int64 n) => (float[8] y) <bool go = {1}, float[8] start = {0,0,0,0,0,0,0,0}> {
        total = Loop(n, go, start) <body = b (int64 i, bool c, float[8] s) => (bool d, float[8] t) {
            d = Identity(c)
            term = Sigmoid(x)
            t = Add(s, term)
        }>
        y = Neg(total)
    }""")
    assert converted(model)[1] == ["Sigmoid"]


@pytest.mark.parametrize(
    ("body", "products"),
    [
        ("MatMul(Softmax(MatMul(h, T10(h))), h)", 2),
        ("T10(MatMul(T10(h), T10(Softmax(MatMul(h, T10(h))))))", 2),
        ("p = Softmax(MatMul(h, T10(h))); a = MatMul(Where(IsNaN(p), 0.0, p), h); a", 2),
        ("ReduceSum(Mul(Softmax<axis=0>(h), h), [0])", 0),
        ("Div(ReduceSum(Mul(h, Cast<to=1>(m)), [0]), Clip(Cast<to=1>(ReduceSum(m, [0])), 1.0))", 0),
        ("LayerNormalization(CumSum(h, 0), ones)", 0),
        ("Tanh(ReduceSum(h, [0]))", 0),
    ],
)
def test_what_is_brought_back_is_converted(body, products):
    *steps, last = body.split("; ")
    text = "; ".join(["x[N,8] int64 m[N,8]: h = MatMul(x, eye)", *steps, f"MatMul({last}, w)"])
    assert converted(program(text, **CONSTANTS))[1].count("MatMul") == 2 + products


def test_a_softmax_over_any_length_stays_in_fp32_outside_attention():
    assert converted(program("x[N,8]: Softmax<axis=0>(MatMul(x, w))", **CONSTANTS))[1] == ["MatMul"]


def test_bf16_has_the_range_for_a_sum_but_not_the_bits_to_run_one():
    model = program("x[N,8]: h = MatMul(x, eye); MatMul(T10(h), h); ReduceMean(h, [0])", **CONSTANTS)
    assert converted(model, "bf16")[1] == ["MatMul", "Transpose", "MatMul"]


CENTRED = {
    "Sub and Div": "MatMul(Div(Sub(x, mean), deviation), w)",
    "Mul and Add": "MatMul(Add(Mul(x, gain), offset), w)",
    "BatchNormalization": "MatMul(BatchNormalization<epsilon=0.0>(x, ones, zeros, mean, variance), w)",
    "its own mean": "MatMul(Mul(Sub(x, ReduceMean(x, [0])), gain), w)",
    "a Gemm's bias": "Gemm(x, folded, bias)",
    "an added bias": "Add(MatMul(x, folded), bias)",
    "a Conv's bias": "Squeeze(Conv(Unsqueeze(x, [2]), kernel, bias), [2])",
    "after a layer": "BatchNormalization<epsilon=0.0>(MatMul(x, eye), ones, zeros, mean, variance)",
    "before a Softmax": "Softmax(Add(MatMul(x, folded), bias))",
}


@pytest.mark.parametrize("precision", FORMATS)
@pytest.mark.parametrize("body", CENTRED.values(), ids=CENTRED)
def test_a_large_mean_is_taken_away_before_rounding(body, precision):
    model, feed = program(f"x[N,8]: MatMul(Tanh({body}), w)", **CONSTANTS), {"x": MEAN + DEVIATION * normal(16, 8)}
    options = {"precision": precision, "simulated": True}
    assert error(model, feed, **options) < 0.03 < error(model, feed, **options, blindly=True)
    assert converted(model, precision)[1][-2:] == ["Tanh", "MatMul"]


@pytest.mark.parametrize("body", ["MatMul(Div(x, 1e6), w)", "MatMul(Log(x), w)"])
def test_a_large_input_is_scaled_before_rounding(body):
    assert error(program(f"x[N,8]: {body}", **CONSTANTS), {"x": 1e6 * LONG["x"][:4]}, simulated=True) < 0.01


SEEN = "And(triangle, keep)"
HIDDEN = "Sub(1.0, Cast<to=1>(keep))"
MASKED = {
    "least float": f"Add(s, Where({SEEN}, 0.0, -3.4028235e38))",
    "-1e9": f"Add(Where({SEEN}, 0.0, -1e9), s)",
    "-1e4": f"Add(s, Where({SEEN}, 0.0, -1e4))",
    "a product": f"Add(s, Mul(Sub(Cast<to=1>({SEEN}), 1.0), 1e9))",
    "with a bias": f"Add(s, Add(B[16,16], Where({SEEN}, 0.0, -1e9)))",
    "summed masks": f"Add(s, Add(Where(triangle, 0.0, -1e9), Mul({HIDDEN}, -1e9)))",
    "an input": "Add(s, given)",
    "chosen": f"Where({SEEN}, s, -3.4028235e38)",
    "subtracted": f"Sub(s, Mul(Sub(1.0, Cast<to=1>({SEEN})), 1e9))",
    "chosen, then added": f"Add(Where(triangle, s, -3.4028235e38), Mul({HIDDEN}, -3.4028235e38))",
    "added in turn": f"Add(Add(s, Where(triangle, 0.0, -1e4)), Mul({HIDDEN}, -1e4))",
    "then scaled": f"Mul(Add(s, Where({SEEN}, 0.0, -1e9)), 0.5)",
}
KEEP = np.arange(16)[None] >= 5
LEFT_PADDED = {"x": normal(16, 8), "keep": KEEP, "given": np.float32(np.where(np.tri(16) * KEEP, 0, -1e30))}
ATTENTION = "x[16,8] bool keep[1,16] given[16,16]: s = MatMul(MatMul(x, w), T10(x)); "


@pytest.mark.parametrize("simulated", [False, True])
@pytest.mark.parametrize("scores", MASKED.values(), ids=MASKED)
def test_rows_that_are_masked_entirely_come_out_as_before(scores, simulated):
    model = program(f"{ATTENTION}MatMul(Softmax({scores}), x)", **CONSTANTS)
    assert error(model, LEFT_PADDED, simulated=simulated) < 0.005
    assert converted(model)[1].count("MatMul") == 3


@pytest.mark.parametrize("name", ["least float", "-1e4", "with a bias", "an input", "chosen"])
def test_the_softmax_of_one_mask_is_converted(name):
    assert "Softmax" in converted(program(f"{ATTENTION}MatMul(Softmax({MASKED[name]}), x)", **CONSTANTS))[1]


@pytest.mark.parametrize("simulated", [False, True])
def test_a_row_of_infinities_still_gives_the_nan_that_the_model_tests_for(simulated):
    text = f"{ATTENTION}p = Softmax(Add(s, Where({SEEN}, 0.0, -inf))); MatMul(Where(IsNaN(p), 0.0, p), x)"
    assert error(program(text, **CONSTANTS), LEFT_PADDED, simulated=simulated) < 0.005


@pytest.mark.parametrize("simulated", [False, True])
def test_the_attention_operator_keeps_its_masked_rows(simulated):
    text = f"x[1,2,16,8] bool keep[1,16]: Attention(MatMul(x, w), x, x, Where({SEEN}, 0.0, -1e9))"
    model = program(text, opset=23, **CONSTANTS)
    assert error(model, {"x": normal(1, 2, 16, 8), "keep": KEEP}, simulated=simulated) < 0.005
    assert "Attention" in converted(model)[1]


@pytest.mark.parametrize("name", ["least float", "chosen, then added"])
def test_tensorrt_fuses_attention_around_its_masks(name, builder):
    heads = "; ".join(f"{each} = T0213(Reshape(MatMul(x, W{each}[256,256]), [1,16,4,64]))" for each in "qkv")
    text = f"x[1,16,256] bool keep[1,16]: {heads}; s = MatMul(q, T0132(k)); MatMul(Softmax({MASKED[name]}), v)"
    kernels = builder.kernels(converted(program(text, **CONSTANTS))[0])
    assert sum("mha" in str(kernel) for kernel in kernels) == 1


TABLE = normal(512, 8)


@pytest.mark.parametrize(
    ("head", "share"),
    [
        ("MatMul(e, T10(table))", 0.5),
        ("MatMul(e, T10(Reshape(table, [-1,8])))", 0.5),
        ("MatMul(e, T10(Slice(table, [1], [512], [0])))", 0.5),
        ("Gemm<transB=1>(e, table)", 0.5),
        ("MatMul(ReduceSum(e, [0]), T10(table))", 1),
    ],
)
def test_a_shared_weight_is_stored_once(head, share):
    model = program(f"int64 i[N]: e = MatMul(Gather(table, i), W[8,8]); {head}", table=TABLE)
    assert converted(model)[0].ByteSize() < share * TABLE.nbytes + 1500
    assert error(model, {"i": np.arange(5)}) < 0.005


def test_a_weight_that_branches_share_is_stored_once():
    model = parse("""g (int64[N] i, bool c) => (float[N,512] y) <float[512,8] table = ?> {
        e = Gather(table, i)
        y = If(c) <then_branch = u () => (float[N,512] p) { head = Transpose(table) p = MatMul(e, head) },
                   else_branch = v () => (float[N,512] q) { q = Gemm<transB=1>(e, table) }>
    }""")
    assert converted(model)[0].ByteSize() < TABLE.nbytes / 2 + 1500
    assert error(model, {"i": np.arange(5), "c": np.array(True)}) < 0.005
