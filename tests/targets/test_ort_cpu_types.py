"""Quantized and fp16 models are written in the types that x86's kernels take."""

import numpy as np
import onnx
import onnx.reference
import pytest
from onnx import TensorProto

from onnxopt.analysis.cost.processors import PROCESSORS
from tests.passes.programs import program
from tests.support import assert_same, ops, optimized, session
from tests.targets.test_ort_cpu_fusions import blocked, newest, runtime_kernels

PAIR = "DequantizeLinear(QuantizeLinear({0}, {1}, int8:{2}), {1}, int8:{2})"
CONV = "Conv({}, DequantizeLinear({}, 0.01, int8:0))"
RESIDUAL = (
    f"x[N,16,4,4]: a = {PAIR.format('x', 0.03, -5)}; b = {PAIR.format(CONV.format('a', 'w'), 0.1, 3)};"
    f"{PAIR.format('Add(a, b)', 0.2, 0)}"
)
GENTLE = np.random.default_rng(0).integers(-64, 65, (16, 16, 1, 1), np.int8)
EXTREME = np.full((16, 16, 1, 1), 127, np.int8)
WITH_VNNI = PROCESSORS["avx512"]._replace(saturates=False)


def rewritten(model, tolerance=1e-6, **plan):
    result = optimized(model, **{"target": "ort-cpu"} | plan)
    onnx.checker.check_model(result, full_check=True)
    assert_same(model, result, tolerance=tolerance)
    return result


def weight_types(model):
    return {tensor.data_type for tensor in model.graph.initializer if np.prod(tensor.dims) >= 256}


@blocked
def test_a_convolution_beside_a_skip_connection_reaches_its_integer_kernel(tmp_path):
    model = program(RESIDUAL, w=GENTLE)
    result = rewritten(model)
    assert not runtime_kernels(model, tmp_path)["QLinearConv"]
    assert {"QLinearConv", "QLinearAdd"} <= set(runtime_kernels(result, tmp_path))
    assert weight_types(result) == {TensorProto.INT8}


def test_weights_that_could_saturate_become_unsigned_too():
    model = program(RESIDUAL.replace("0.1,", "0.9,"), w=EXTREME)
    result, feed = rewritten(model), {"x": np.full((1, 16, 4, 4), 3.5, np.float32)}
    assert weight_types(result) == {TensorProto.UINT8}
    np.testing.assert_array_equal(session(result, fused=True).run(None, feed), session(model).run(None, feed))
    assert weight_types(rewritten(model, rates=WITH_VNNI)) == {TensorProto.UINT8}


def test_weights_stay_signed_for_vnni_only_in_a_model_that_needs_it_already():
    other = PAIR.format(CONV.format(PAIR.format("Tanh(x)", 0.01, 0), "v"), 0.9, 0)
    model = program(f"{RESIDUAL.replace('0.1,', '0.9,')}; {other}", w=EXTREME, v=-EXTREME)
    assert weight_types(optimized(model, target="ort-cpu", rates=WITH_VNNI)) == {TensorProto.INT8}
    assert TensorProto.UINT8 in weight_types(optimized(model, target="ort-cpu"))


@pytest.mark.parametrize(("axis", "becomes_unsigned"), [(0, False), (-2, False), (1, True)])
def test_weights_with_a_step_for_each_row_are_kept_from_the_integer_kernel(axis, becomes_unsigned):
    text = f"x[4,16]: a = {PAIR.format('x', 0.03, -5)}; Add(a, MatMul(a, DequantizeLinear<axis={axis}>(m, steps, z)))"
    model = program(text, m=GENTLE[..., 0, 0], steps=np.geomspace(0.001, 0.1, 16, dtype="f"), z=np.zeros(16, np.int8))
    result, feed = rewritten(model), {"x": np.random.default_rng(0).normal(size=(4, 16)).astype("f")}
    assert (TensorProto.UINT8 in {tensor.data_type for tensor in result.graph.initializer}) == becomes_unsigned
    np.testing.assert_allclose(session(result, fused=True).run(None, feed), session(model).run(None, feed), atol=1e-3)


def saturating_kernels(model, folder):
    """How many of the runtime's kernels have int8 weights of which a pair, times 255, may not fit 16 bits."""
    runtime_kernels(model, folder)
    graph = onnx.shape_inference.infer_shapes(onnx.load(folder / "run.onnx")).graph
    stored = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    slots = {"QLinearConv": (3, 5), "QLinearMatMul": (3, 5), "QGemm": (3, 5), "MatMulIntegerToFloat": (1, 5)}
    operands = [[node.input[slot] for slot in slots[node.op_type]] for node in graph.node if node.op_type in slots]
    signed = [weights for weights, zero in operands if stored[zero].dtype == np.int8]
    return sum(name not in stored or abs(stored[name].astype(int)).max() > 64 for name in signed)


TRAINED = PAIR.format("f", 0.01, 0)
SQUARE = {"w": EXTREME, "f": EXTREME * np.float32(0.01), "m": EXTREME[..., 0, 0], "steps": np.full(16, 0.01, "f")}
PRODUCTS = {
    "floats behind a pair": f"Conv(a, {TRAINED})",
    "with a step for each filter": "Conv(a, DequantizeLinear<axis=0>(QuantizeLinear<axis=0>(f, steps, z), steps, z))",
    "computed floats": f"Conv(a, {PAIR.format('Mul(f, 0.9)', 0.01, 0)})",
    "floats alone": "Conv(a, f)",
    "moved integers": "Conv(a, DequantizeLinear(T1023(w), 0.01, int8:0))",
    "an input": "Conv(a, DequantizeLinear(given, 0.01, int8:0))",
    "moved after the step": "MatMul(a, T10(DequantizeLinear(m, 0.01, int8:0)))",
    "behind a shuffle": "MatMul(T0132(a), DequantizeLinear(m, 0.01, int8:0))",
    "behind a pool": CONV.format("MaxPool<kernel_shape=[1,1]>(a)", "w"),
    "another activation": f"MatMul(a, {PAIR.format('Tanh(x)', 0.008, 0)})",
}


@blocked
@pytest.mark.parametrize("product", PRODUCTS.values(), ids=PRODUCTS)
def test_no_kernel_comes_to_saturate_whichever_way_its_weights_take(product, tmp_path):
    header = f"x[1,16,16,16] int8 given[16,16,1,1]: a = {PAIR.format('x', 0.03, -5)}"
    text = f"{header}; b = {PAIR.format(product, 0.9, 3)}; {PAIR.format('Add(a, b)', 0.9, 0)}"
    model = program(text, z=np.zeros(16, np.int8), **SQUARE)
    assert saturating_kernels(rewritten(model), tmp_path) <= saturating_kernels(model, tmp_path)


@blocked
@pytest.mark.parametrize(("weights", "kind"), [(GENTLE, TensorProto.INT8), (EXTREME, TensorProto.UINT8)])
def test_trained_quantizers_reach_the_integer_kernel_that_suits_their_weights(weights, kind, tmp_path):
    text = RESIDUAL.replace("DequantizeLinear(w, 0.01, int8:0)", TRAINED).replace("0.1,", "0.9,")
    result = rewritten(program(text, f=weights * np.float32(0.01)))
    assert runtime_kernels(result, tmp_path)["QLinearConv"] == 1
    assert not saturating_kernels(result, tmp_path)
    assert kind in weight_types(onnx.load(tmp_path / "run.onnx"))


@pytest.mark.parametrize(
    ("text", "plan"),
    [
        (RESIDUAL, {"processor": "other"}),
        (RESIDUAL, {"target": "portable"}),
        (f"x[N,16,4,4]: {CONV.format(PAIR.format('x', 0.03, -5), 'w')}", {}),
        ("x[N]: q = QuantizeLinear(x, 0.1, int8:0); d = DequantizeLinear(q, 0.1, int8:0); Mul(d, d); q", {}),
    ],
)
def test_activations_stay_signed(text, plan):
    result = rewritten(program(text, w=GENTLE), **plan)
    assert TensorProto.UINT8 not in {tensor.data_type for tensor in result.graph.initializer}


HALVES = {
    name: np.random.default_rng(0).normal(size=shape).astype(np.float16) / 8
    for name, shape in [("w", (256, 256)), ("g", 256)]
}
BLOCK = """float16 x[1,N,256]: p = MatMul(x, w);
    a = Mul(Mul(p, float16:14336), Add(Erf(Div(p, float16:15784)), float16:15360));
    d = Sub(a, ReduceMean(a, [-1]));
    Mul(Div(d, Sqrt(Add(ReduceMean(Pow(d, float16:16384), [-1]), float16:168))), g)"""
"""The text syntax gives an fp16 number by its bits: these are 0.5, √2, 1, 2 and 1e-5."""


@newest
def test_an_fp16_models_gelu_and_norm_fuse_and_its_weights_stay_small(tmp_path):
    model = program(BLOCK, **HALVES)
    result = rewritten(model, tolerance=1e-2)
    assert {"Gelu", "LayerNormalization"} <= set(runtime_kernels(result, tmp_path))
    assert result.ByteSize() < model.ByteSize() + 4096


def test_an_fp16_norm_between_the_models_ends_is_computed_in_fp32():
    model = program("""float16 x[N,256]: d = Sub(x, ReduceMean(x, [-1]));
        Div(d, Sqrt(Add(ReduceMean(Mul(d, d), [-1]), float16:168)))""")
    assert ops(rewritten(model, tolerance=1e-2)) == {"Cast": 2, "LayerNormalization": 1}


def test_a_cast_of_the_models_own_still_rounds():
    model = program("x[N]: Mul(Cast<to=10>(x), Cast<to=10>(x))")
    result = rewritten(model, tolerance=1e-3)
    feed = {"x": np.array([1.0004], np.float32)}
    assert onnx.reference.ReferenceEvaluator(result).run(None, feed)[0] == 1


@pytest.mark.parametrize(
    ("text", "plan"),
    [
        (BLOCK, {"processor": "other"}),
        (BLOCK, {"precision": "fp16"}),
        ("float16 x[N,4] float16 y[N,4]: T10(Concat<axis=0>(x, y))", {}),
        ("float16 x[N,4] float16 y[N,4]: Less(Mul(x, y), y)", {}),
    ],
)
def test_fp16_stays(text, plan):
    assert not ops(rewritten(program(text, **HALVES), tolerance=1e-2, **plan))["Cast"]
