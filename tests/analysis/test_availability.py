"""The table of kernels, held against the installed ONNX Runtime and TensorRT."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import onnxopt
from onnxopt.analysis import availability
from onnxopt.analysis.shapes import Shapes
from onnxopt.graph import from_proto
from onnxopt.targets.ort_cpu.limits import cpu_gaps
from onnxopt.targets.tensorrt.limits.table import tensorrt_gaps
from tests.support import parse, session
from tests.tensorrt_support import needs_rtx, saved

TYPES = [
    "float16", "float", "double", "bfloat16", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64",
    "bool",
]  # fmt: skip
OPSETS = (7, 11, 13, 18, 21, 22)
PARAMETERS = """<int64[1] k = {1}, int64 axis = {0}, int64[4] ones = {1,1,1,1}, int64[8] pads = {0,0,0,1,0,0,0,1},
    float[4] scales = {1,1,2,2}, float[0] roi = {}, bool mask = {1}, int64[1,1,1,1] at = {0}, int64[1,1] row = {0}>"""
CALLS = {
    """Abs Acos Acosh ArgMax ArgMin Asin Asinh Atan Atanh Ceil Clip Cos Cosh Elu Erf Exp Flatten Floor Gelu
    GlobalAveragePool GlobalLpPool GlobalMaxPool HardSigmoid HardSwish Hardmax Identity IsNaN LeakyRelu Log LogSoftmax
    LpNormalization MeanVarianceNormalization Mish Neg NonZero Not Reciprocal ReduceL1 ReduceL2 ReduceLogSum
    ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare Relu Round Selu Shape Sigmoid
    Sign Sin Sinh Softmax Softplus Softsign Sqrt Squeeze Tan Tanh ThresholdedRelu Transpose Trilu""": "(x)",
    """Add And Conv ConvTranspose Div Equal Greater GreaterOrEqual Less LessOrEqual MatMul Max Mean
    Min Mul Or PRelu Pow Sub Sum""": "(x, x)",
    "AveragePool LpPool MaxPool": "<kernel_shape=[1,1]>(x)",
    "DepthToSpace SpaceToDepth": "<blocksize=1>(x)",
    "BitShift": '<direction="LEFT">(x, x)',
    "Cast": "<to=1>(x)",
    "Concat": "<axis=0>(x, x)",
    "CumSum": "(x, axis)",
    "Einsum": '<equation="abij,abjk->abik">(x, x)',
    "Expand Reshape Tile": "(x, ones)",
    "EyeLike": "(m)",
    "Gather": "(x, axis)",
    "GatherElements": "(x, at)",
    "GatherND": "(x, row)",
    "Gemm": "(m, m, m)",
    "InstanceNormalization": "(x, v, v)",
    "LayerNormalization": "(pair, pair)",
    "LRN": "<size=1>(x)",
    "Mod": "<fmod=1>(x, x)",
    "Pad": "(x, pads)",
    "Resize": "(x, roi, scales)",
    "Slice": "(x, k, k)",
    "TopK": "(x, k)",
    "Unsqueeze": "(x, k)",
    "Where": "(mask, x, x)",
}
SCATTERS = [
    (op, f'<reduction="{reduction}">(x, {indices}, x)')
    for op, indices in (("ScatterElements", "at"), ("ScatterND", "row"))
    for reduction in ("none", "add", "mul", "min", "max")
]
NODES = [(op, call) for ops, call in CALLS.items() for op in ops.split()] + SCATTERS


def one_node(op, call, dtype, opset):
    """A model of one node, or None if the call does not suit the opset or the type."""
    inputs = f"{dtype}[1,1,1,1] x, {dtype}[1,1] m, {dtype}[1] v, {dtype}[2] pair"
    model = parse(f"g ({inputs}) => () {PARAMETERS} {{ {'y, i' if op == 'TopK' else 'y'} = {op}{call} }}", opset)
    try:
        (y,) = (v for v in onnx.shape_inference.infer_shapes(model, True, True).graph.value_info if v.name == "y")
        model.graph.output.append(y)
        onnx.checker.check_model(model)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
        return None
    return model


def gaps(model, *runtimes):
    Shapes(editable := from_proto(model))
    (node,) = editable.graph.nodes
    return availability.gaps(node, editable.opset, runtimes)


def runs(model):
    """NumPy has no bf16, so such a model is only loaded."""
    dtype = model.graph.input[0].type.tensor_type.elem_type
    one = np.ones((), helper.tensor_dtype_to_np_dtype(dtype))
    feed = {"x": one.reshape(1, 1, 1, 1), "m": one.reshape(1, 1), "v": one.reshape(1), "pair": one.repeat(2)}
    try:
        loaded = session(model)
        if dtype != TensorProto.BFLOAT16:
            loaded.run(None, feed)
    except Exception:  # the runtime's errors have no other base
        return False
    return True


def distinct_opsets(op):
    """One opset for each version of the operator."""
    defined = (opset for opset in OPSETS if onnx.defs.has(op, opset))
    return {onnx.defs.get_schema(op, opset).since_version: opset for opset in defined}.values()


@pytest.mark.parametrize(("op", "call"), NODES)
def test_the_cpu_provider_runs_whatever_the_table_allows(op, call):
    models = {(dtype, opset): one_node(op, call, dtype, opset) for dtype in TYPES for opset in distinct_opsets(op)}
    allowed = [key for key, model in models.items() if model and not gaps(model, cpu_gaps)]
    assert allowed
    assert [key for key in allowed if not runs(models[key])] == []


@pytest.mark.parametrize(
    ("op", "call", "dtype"),
    [
        ("Conv", "(x, x)", "double"),
        ("EyeLike", "<dtype=10>(m)", "int32"),
        ("ScatterElements", '<reduction="add">(x, at, x)', "float16"),
        ("ScatterND", '<reduction="max">(x, row, x)', "float16"),
        ("Where", "(mask, x, x)", "bool"),
    ],
)
def test_a_valid_node_may_have_no_kernel(op, call, dtype):
    model = one_node(op, call, dtype, 18)
    assert not gaps(model)
    assert gaps(model, cpu_gaps)
    assert not runs(model)


def test_a_type_may_come_with_a_later_opset():
    text = "g (int32[2] x) => (int32[2] y) { y = Max(x, x) }"
    assert gaps(parse(text, 11)) == {"Max has no int32 form at opset 11"}
    assert not gaps(parse(text, 12))


@needs_rtx
def test_tensorrt_refuses_what_the_table_says(tmp_path):
    model = parse("g (bfloat16[2] x) => (bfloat16[2] y) { y = HardSwish(x) }", 22)
    assert gaps(model, tensorrt_gaps) == {"TensorRT has no bf16 HardSwish"}
    assert "HardSwish" in onnxopt.build(saved(tmp_path, model)).error
