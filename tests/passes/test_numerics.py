"""A regrouping is made where it is safe in floats, and only there."""

import numpy as np
import onnx.reference
import pytest

from onnxopt.targets import TARGETS
from tests.passes.programs import leaves, program
from tests.support import check, ops, optimized, parse

RNG = np.random.default_rng(0)


def half(*shape, spread=1.0):
    return np.float16(RNG.standard_normal(shape) * spread)


def agreeing(text, x, tolerance, target="portable", **arrays):
    """The operators that are left. The reference evaluator really computes in the model's types."""
    model = program(text, **arrays)
    result = optimized(model, target=target)
    (expected,), (actual,) = (onnx.reference.ReferenceEvaluator(m).run(None, {"x": x}) for m in (model, result))
    assert np.isfinite(expected).all()
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max())
    return ops(result)


@pytest.mark.parametrize(
    "jump",
    [
        "Floor({})",
        "Ceil(Neg({}))",
        "Round(Add({}, 0.5))",
        "Cast<to=7>(T10({}))",
        "Cast<to=9>(Sub({}, x))",
        "GreaterOrEqual({}, 13.0)",
        "Floor(Log(Concat<axis=0>({}, x)))",
        "Mod<fmod=1>({}, 13.0)",
    ],
)
def test_no_rounding_moves_before_a_jump(jump):
    model = program("x[N,3]: " + jump.format("Div(Mul(x, 13.0), 11.0)"))
    assert ops(optimized(model)) == ops(model)


@pytest.mark.parametrize("position", ["Cast<to=1>(i)", "CumSum(x, 0)"])
@pytest.mark.parametrize("op", ["Sin", "Cos"])
def test_no_rounding_moves_into_an_angle_that_grows_with_a_position(op, position):
    model = program(f"int64 i[N,3] x[N,3]: {op}(Div(Mul({position}, 13.0), 11.0))")
    assert ops(optimized(model)) == ops(model)


@pytest.mark.parametrize(
    ("text", "left"),
    [
        ("x[N,3]: Sin(Div(Mul(x, 13.0), 11.0))", "Mul Sin"),
        ("x[N,3]: Relu(Div(Mul(x, 13.0), 11.0))", "Mul Relu"),
        ("x[N,3]: Div(Mul(Floor(x), 13.0), 11.0)", "Floor Mul"),
        ("x[N,3]: Floor(Div(MatMul(x, W[3,4]), 11.0))", "MatMul Div Floor"),
        ("x[N,3]: Floor(MatMul(Div(x, 11.0), W[3,4]))", "Div MatMul Floor"),
        ("x[N,3]: ArgMax<axis=1>(Div(MatMul(x, W[3,4]), 11.0))", "MatMul ArgMax"),
        ("x[N,3]: MatMul(Div(Sub(x, [123.7,116.3,103.5]), 58.4), W[3,4])", "Gemm"),
        ("x[N,3]: Sub(Add(x, 12582912.0), 12582912.0)", "Add Sub"),
    ],
)
def test_what_is_left(text, left):
    leaves(text, left)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    "text",
    [
        "MatMul(Div(Sub(x, m), s), w)",
        "Add(Mul(Div(Sub(x, m), s), 2.0), 1.0)",
        "MatMul(BatchNormalization<epsilon=0.0>(x, [1.0,1.0], [0.0,0.0], m, Mul(s, s)), w)",
        "Div(Sub(MatMul(x, eye), m), s)",
        "MatMul(Sub(MatMul(x, eye), m), w)",
    ],
)
@pytest.mark.parametrize(("mean", "spread"), [(1.7e9, 300), (3e4, 0.01)])
def test_a_large_mean_is_subtracted_first(text, mean, spread, target):
    x = np.float32(mean + spread * RNG.standard_normal((5, 2)))
    arrays = {"m": np.float32([mean] * 2), "s": np.float32([spread] * 2), "w": np.float32([[0.7], [-0.3]])}
    agreeing(f"x[N,2]: {text}", x, 1e-5, target, eye=np.eye(2, dtype=np.float32), **arrays)


def test_a_small_mean_with_a_smaller_spread_is_subtracted_first():
    x = np.float32(37.77 + 1e-3 * RNG.standard_normal((5, 2)))
    agreeing("x[N,2]: MatMul(Div(Sub(x, 37.77), 0.001), W[2,3])", x, 1e-5)


@pytest.mark.parametrize(
    ("text", "spread", "constants"),
    [
        ("MatMul(Div(x, c), w)", 8000, {"c": 32768, "w": half(64, 8, spread=0.01)}),
        ("Mul(MatMul(x, w), c)", 8000, {"c": 2.0**-14, "w": half(64, 8, spread=0.01)}),
        ("MatMul(Mul(x, c), w)", 0.001, {"c": 2000, "w": half(64, 8, spread=50)}),
        ("MatMul(Div(x, c), w)", [8000, 1] * 32, {"c": [32768, 4] * 32, "w": half(64, 8, spread=0.002)}),
        ("MatMul(MatMul(x, v), w)", 8000, {"v": half(64, 64, spread=2e-4), "w": half(64, 8, spread=1e-4)}),
        ("Mul(Mul(x, c), c)", 8000, {"c": 2e-4}),
        ("Div(Div(x, c), c)", 0.001, {"c": 0.002}),
        ("Mul(x, Sigmoid(Mul(Mul(x, c), c)))", 0, {"c": 300}),
        ("MatMul(CumSum(Div(Abs(x), c), 1), w)", 8000, {"c": 64, "w": half(64, 8)}),
    ],
)
def test_fp16_stays_in_range(text, spread, constants):
    x = np.float16(RNG.standard_normal((4, 64)) * spread)
    agreeing(f"float16 x[N,64]: {text}", x, 4e-3, **{name: np.float16(c) for name, c in constants.items()})


@pytest.mark.parametrize("text", ["MatMul(Div(x, c), w)", "MatMul(ReduceSum(Div(Sigmoid(x), c), [0]), w)"])
def test_fp16_scales_are_folded_where_they_fit(text):
    left = agreeing(f"float16 x[4,64]: {text}", half(4, 64), 4e-3, c=np.float16(8), w=half(64, 8))
    assert "Div" not in left


def test_fp32_weights_stay_in_range():
    x, w = np.float32(RNG.standard_normal((4, 3)) * 1e30), np.float32(RNG.standard_normal((3, 2)) * 1e-20)
    agreeing("x[N,3]: MatMul(Mul(x, 1e-30), w)", x, 1e-5, w=w)


@pytest.mark.parametrize(
    ("source", "products"),
    [("Log(Relu(x))", 2), ("Pow(Relu(x), -2.0)", 2), ("Where(Less(x, 0.0), -inf, x)", 2), ("Tanh(Log(Relu(x)))", 1)],
)
def test_sums_of_infinite_terms_are_not_regrouped(source, products):
    assert ops(leaves(f"x[N,2]: MatMul(MatMul({source}, V[2,8]), W[8,2])"))["MatMul"] == products


def test_a_logarithm_before_a_floor_is_folded_as_the_runtime_computes_it():
    powers = np.float32([[base**exponent for exponent in range(1, 8)] for base in range(2, 11)])
    model = program("x[1]: Add(x, Floor(Div(Log(powers), Log(bases))))", powers=powers, bases=powers[:, :1])
    check(model, "Add")


def test_fp16_constants_are_summed_in_fp32():
    terms = {"big": np.float16([2048]), "one": np.float16([1])}
    result = optimized(program("float16 x[1]: Mul(x, Sum(big, one, one, one, one))", **terms))
    assert [onnx.numpy_helper.to_array(tensor).item() for tensor in result.graph.initializer] == [2052]


@pytest.mark.parametrize(("dtype", "guards"), [("float", 0), ("float16", 1)])
def test_the_guard_of_scores_that_could_overflow_stays(dtype, guards):
    text = f"{dtype} x[2,4,8]: p = Softmax(MatMul(x, T021(x))); MatMul(Where(IsNaN(p), {dtype}:0, p), x)"
    assert ops(optimized(program(text)))["IsNaN"] == guards


STUMP = """ai.onnx.ml.TreeEnsembleRegressor<
    n_targets=1, nodes_treeids=[0,0,0], nodes_nodeids=[0,1,2], nodes_featureids=[0,0,0],
    nodes_modes=["BRANCH_LT","LEAF","LEAF"], nodes_values=[0.5,0.0,0.0], nodes_truenodeids=[1,0,0],
    nodes_falsenodeids=[2,0,0], target_treeids=[0,0], target_nodeids=[1,2], target_ids=[0,0], target_weights=[1.0,2.0]
>"""
COLUMNS = " ".join(f"c{at} = Slice <starts=[{at}], ends=[{at + 1}], axes=[1]> (s)" for at in range(80))


@pytest.mark.parametrize(
    ("reader", "is_merged"),
    [
        (f"y = {STUMP}(s)", False),
        (f"t = ai.onnx.ml.Scaler<offset=[1.0], scale=[2.0]>(s) y = {STUMP}(t)", False),
        (f"t = ai.onnx.ml.ArrayFeatureExtractor(s, i) y = {STUMP}(t)", False),
        (f"{COLUMNS} t = Concat<axis=1>({', '.join(f'c{at}' for at in range(79, -1, -1))}) y = {STUMP}(t)", False),
        ("y = ai.onnx.ml.Binarizer<threshold=0.5>(s)", False),
        ("y = ai.onnx.ml.Imputer<replaced_value_float=1.0, imputed_value_floats=[0.0]>(s)", False),
        ("y = ai.onnx.ml.Imputer<replaced_value_float=nan, imputed_value_floats=[0.0]>(s)", True),
        ("y = custom.Bucketize(s)", False),
        ("y = com.microsoft.Gelu(s)", True),
        ('y = ai.onnx.ml.Normalizer<norm="L2">(s)', True),
    ],
    ids=lambda case: str(case)[:30],
)
def test_no_rounding_moves_before_a_tree_or_an_unknown_operator(reader, is_merged):
    model = parse(f"""<ir_version: 8, opset_import: ["" : 9, "ai.onnx.ml" : 3, "com.microsoft" : 1, "custom" : 1]>
        g (float[N,80] x) => (float[N,?] y) <float a = {{13}}, float b = {{11}}, int64[1] i = {{3}}>
        {{ m = Mul(x, a) s = Div(m, b) {reader} }}""")
    assert ("Div" not in ops(optimized(model))) == is_merged
