"""What mixed precision protects by structure.

Each model is converted with no run at all. It then meets inputs that generated ones never reach, with every 16-bit
value really rounded.
"""

import numpy as np
import pytest

from onnxopt.analysis.shapes import Shapes
from onnxopt.graph import from_proto, to_proto
from onnxopt.precision.half import policy, recast
from onnxopt.precision.half.formats import FORMATS
from tests.passes.programs import program
from tests.support import parse, session

ROWS = np.random.default_rng(0).standard_normal((2, 8)).astype(np.float32)
SILENCE = {"x": ROWS * np.float32([[0], [1]])}
LOUD = {"x": ROWS * 30}
FAR = np.array([[4091], [30001]])
FREQUENCIES = np.float32(10000.0 ** (-np.arange(8) / 8))
CONSTANTS = {
    "f": FREQUENCIES,
    "row": FREQUENCIES[None],
    "angles": np.float32([[0], [4091.3]]) * FREQUENCIES,
    "bank": np.abs(ROWS.T @ ROWS),
    "eye": np.eye(8, dtype=np.float32),
}


def can_round(node):
    has_floats = any(value.dtype == recast.FLOAT for value in (*node.inputs, *node.outputs))
    return has_floats and node.op not in ("CastLike", "Range")


def rounded(model, precision, protects=True):
    """The model as it would compute in 16 bits, and the operators that do."""
    Shapes(editable := from_proto(model))
    rules = policy.assess(editable, to := FORMATS[precision], {})
    low = {*rules.candidates, *(() if protects else (node for node in editable.graph.walk() if can_round(node)))}
    recast.convert(editable, low, rules.masks, to, interface=False)
    recast.simulate(editable, to)
    return to_proto(editable), [node.op for node in rules.candidates]


def is_close(model, precision, feed, protects=True):
    expected, actual = (session(m).run(None, feed)[0] for m in (model, rounded(model, precision, protects)[0]))
    tolerance = {"fp16": 0.01, "bf16": 0.05}[precision] * np.abs(expected).max()
    return expected.shape == actual.shape and np.allclose(actual, expected, rtol=0, atol=tolerance)


def around(body, inputs=""):
    """A body that reads `h`, between two products."""
    return program(f"x[N,8] {inputs}: h = MatMul(x, eye); MatMul({body}, W[8,8])", **CONSTANTS)


PEAK = "ReduceMax(Abs(h), [1])"
CASES = {
    "added guard": (f"Div(h, Add({PEAK}, 1e-8))", "", SILENCE),
    "Max floor": (f"Div(h, Max({PEAK}, 1e-12))", "", SILENCE),
    "Clip floor": (f"Div(h, Expand(Clip({PEAK}, 1e-9), Shape(h)))", "", SILENCE),
    "Where floor": (f"Div(h, Where(Equal({PEAK}, 0.0), 1e-10, {PEAK}))", "", SILENCE),
    "filled guard": ("Div(h, Add(Abs(h), Expand(1e-8, Shape(h))))", "", SILENCE),
    "guard of any type": ("Div(h, Add(Abs(h), CastLike(double:1e-8, h)))", "", SILENCE),
    "guard as a bias": ("Log(Gemm(Abs(h), bank, 1e-9))", "", SILENCE),
    "squared guard": (f"Div(h, Pow(Add({PEAK}, 1e-4), 2.0))", "", SILENCE),
    "reciprocal": (f"Mul(h, Neg(Reciprocal(Add({PEAK}, 1e-6))))", "", SILENCE),
    "inverse root": (f"Mul(h, Pow(Add({PEAK}, 1e-12), -0.5))", "", SILENCE),
    "one over a root": (f"Mul(h, Div(1.0, Sqrt(Add({PEAK}, 1e-12))))", "", SILENCE),
    "logarithm": ("Log(Max(Relu(h), 1e-10))", "", SILENCE),
    "log-mel": ("Log(Clip(MatMul(Mul(h, h), bank), 1e-12))", "", {"x": ROWS * 1e-4}),
    "logit": ("Log(Sub(1.0, Clip(Tanh(h), 0.0, 0.9999)))", "", LOUD),
    "atanh": ("Atanh(Clip(h, -0.99999, 0.99999))", "", LOUD),
    "softplus": ("Log(Add(Exp(h), 1.0))", "", LOUD),
    "log of softmax": ("Log(Softmax(h))", "", {"x": ROWS * 20}),
    "long mean": (
        "Div(ReduceSum(Abs(h), [0]), Cast<to=1>(Gather(Shape(h), 0)))",
        "",
        {"x": np.tile(ROWS * 30, (4096, 1))},
    ),
    "rotary": ("Mul(h, Cos(Mul(Cast<to=1>(p), f)))", "int64 p[N,1]", {"x": ROWS, "p": FAR}),
    "rotary by a product": ("Mul(h, Sin(MatMul(Cast<to=1>(p), row)))", "int64 p[N,1]", {"x": ROWS, "p": FAR}),
    "rotary by an Einsum": (
        'Mul(h, Sin(Einsum<equation="ni,j->nj">(Cast<to=1>(p), f)))',
        "int64 p[N,1]",
        {"x": ROWS, "p": FAR},
    ),
    "angles from a table": ("Mul(h, Cos(Gather(angles, p)))", "int64 p[N]", {"x": ROWS, "p": np.array([1, 1])}),
    "timestep": ("Add(h, Sin(Mul(Mul(t, 1000.0), f)))", "t[N,1]", {"x": ROWS, "t": np.float32([[0.9817], [4.321]])}),
    "accumulated phase": ("Sin(CumSum(Add(Mul(h, 0.0), 3.0), 0))", "", {"x": np.tile(ROWS, (2048, 1))}),
    "distance": (
        "Add(h, Sub(Cast<to=1>(p), Cast<to=1>(q)))",
        "int64 p[N,1] int64 q[N,1]",
        {"x": ROWS, "p": FAR, "q": FAR - 3},
    ),
    "count": ("Add(h, Mul(Cast<to=1>(p), 1e-4))", "int64 p[N,1]", {"x": ROWS, "p": FAR * 3}),
    "causal comparison": (
        "Where(Less(t, u), h, 0.0)",
        "t[N,1] u[N,1]",
        {"x": ROWS, "t": np.float32(FAR), "u": np.float32(FAR + 1)},
    ),
}


@pytest.mark.parametrize("precision", FORMATS)
@pytest.mark.parametrize(("body", "inputs", "feed"), CASES.values(), ids=CASES)
def test_it_survives_real_inputs_and_the_products_are_converted(body, inputs, feed, precision):
    model = around(body, inputs)
    assert is_close(model, precision, feed)
    assert rounded(model, precision)[1].count("MatMul") == 2


@pytest.mark.parametrize(("body", "inputs", "feed"), CASES.values(), ids=CASES)
def test_it_would_not_survive_without_the_protection(body, inputs, feed):
    assert not is_close(around(body, inputs), "fp16", feed, protects=False)


@pytest.mark.parametrize("precision", FORMATS)
@pytest.mark.parametrize("gap", ["4096.0", "Add(ReduceMax(box), 2000.0)"])
def test_boxes_that_are_moved_apart_by_class_keep_their_size(gap, precision):
    text = f"""x[1,2,8] int64 c[1,2,1] s[1,1,2]: box = Slice(MatMul(x, eye), [0], [4], [2]);
        NonMaxSuppression(Add(box, Mul(Cast<to=1>(c), {gap})), s, [9], [0.5])"""
    boxes = np.float32([[[1, 1, 5, 5, 0, 0, 0, 0], [1, 1, 5, 6, 0, 0, 0, 0]]])
    feed = {"x": boxes, "c": np.full((1, 2, 1), 9), "s": np.float32([[[0.9, 0.8]]])}
    model, low = rounded(program(text, **CONSTANTS), precision)
    assert session(model).run(None, feed)[0].tolist() == [[0, 0, 0]]
    assert low == ["MatMul"]


def test_a_sampling_grid_is_computed_in_fp32():
    text = "x[1,2,4,4]: GridSample(x, Add(T0231(Conv<pads=[1,1,1,1]>(x, W[2,2,3,3])), G[1,4,4,2]))"
    assert rounded(program(text), "fp16")[1] == ["Conv"]


def test_a_path_leaves_a_branch():
    text = """g (float[N,1] t, bool c) => (float[N,1] y) <float k = {1000}> {
        a = If(c) <then_branch = u () => (float[N,1] p) { p = Mul(t, k) },
                   else_branch = v () => (float[N,1] q) { q = Neg(t) }>
        y = Sin(a)
    }"""
    assert rounded(parse(text), "fp16")[1] == []


@pytest.mark.parametrize(
    "body",
    [
        "Div(h, Add(Abs(h), 1.0))",
        "Add(Mul(h, 1e-3), 1e-3)",
        "Mul(h, Sigmoid(h))",
        "Add(h, Sin(Mul(h, A[8])))",
        "Where(Greater(h, 0.0), h, Neg(h))",
        "MatMul(Softmax(Div(MatMul(h, T10(h)), Sqrt(Cast<to=1>(Gather(Shape(h), 0))))), h)",
    ],
)
def test_ordinary_arithmetic_is_not_protected(body):
    Shapes(model := from_proto(around(body)))
    assert not policy.assess(model, FORMATS["fp16"], {}).kept


def test_a_guard_does_not_spread_down_the_residual_stream():
    block = "Add({0}, Div({0}, Add(Abs({0}), 1e-8)))".format
    model = program(f"x[N,8]: h = MatMul(x, eye); a = {block('h')}; MatMul({block('a')}, W[8,8])", **CONSTANTS)
    assert rounded(model, "fp16")[1] == ["MatMul", "Abs", "Add", "Abs", "Add", "MatMul"]
