"""Weights that are pruned to 2:4 stay so. Each case also shows that the same rewrite does fire on dense weights."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from onnxopt.graph import Tensor, load, to_proto
from onnxopt.pipeline import Plan, run
from onnxopt.pipeline.catalog import PASSES
from onnxopt.runtime.ort import evaluate
from tests.passes.programs import program
from tests.support import check, ops

EVERYTHING = tuple(name for name, entry in PASSES.items() if entry.optional)


def dense(*shape, seed=0):
    return (np.random.default_rng(seed).standard_normal(shape) / np.sqrt(max(shape))).astype(np.float32)


def pruned(weight, axis):
    """The two largest of every four along an axis. A pruned negative weight is -0, as a mask leaves it."""
    along = np.moveaxis(weight, axis, -1)
    ranks = np.abs(along.reshape(-1, 4)).argsort().argsort()
    return np.moveaxis(along * (ranks >= 2).reshape(along.shape), -1, axis)


def pruned_nonzeros(model):
    """How many nonzero weights a sparse kernel could take."""
    weights = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    total = 0
    for node in model.graph.node:
        if node.op_type in ("MatMul", "Gemm", "Conv"):
            flags = {attribute.name: attribute.i for attribute in node.attribute}
            axes = {"MatMul": (-1, -2), "Gemm": (1 - flags.get("transA", 0), flags.get("transB", 0)), "Conv": (1, 1)}
            for name, axis in zip(node.input, axes[node.op_type], strict=False):
                if name in weights and weights[name].shape[axis] % 4 == 0:
                    per_group = (np.moveaxis(weights[name], axis, -1) != 0).reshape(-1, 4).sum(axis=1)
                    total += per_group.sum() if per_group.max() <= 2 else 0
    return total


def attention(x, size):
    heads = f"T{{0}}(Reshape(Add(MatMul({x}, {{1}}), {{2}}[{4 * size}]), [0,0,4,{size}]))".format
    scores = f"MatMul({heads('0213', 'q', 'Qb')}, {heads('0231', 'k', 'Kb')})"
    mixed = f"MatMul(Softmax({scores}), {heads('0213', 'v', 'Vb')})"
    return f"MatMul(Reshape(T0213({mixed}), [0,0,{4 * size}]), o)"


def projections(size):
    return {"q": (64, 4 * size), "k": (64, 4 * size), "v": (64, 4 * size), "o": (4 * size, 8)}


ENLARGED = 'Resize<mode="linear">(x, , [1.0,1.0,4.0,4.0])'
CASES = {
    "merged": ("x[N,16]: MatMul(MatMul(x, v), w)", {"v": (16, 64), "w": (64, 8)}, {}),
    "merged with a dense one": ("x[N,16]: MatMul(MatMul(x, v), W[64,8])", {"v": (16, 64)}, {}),
    "merged convolutions": ("x[1,8,16,16]: Conv(Conv(x, V[32,8,1,1]), w)", {"w": (8, 32, 3, 3)}, {}),
    "winograd": (
        "uint8 x[1,64,18,18]: Conv(Cast<to=1>(x), w)",
        {"w": (64, 64, 3, 3)},
        {"target": "ort-cpu", "force": ("winograd",)},
    ),
    "a dense sibling": (
        "x[N,3,8]: MatMul(x, w); MatMul(x, K[8,6])",
        {"w": (8, 4)},
        {"force": ("siblings",), "skip": ("split-weights",)},
    ),
    "a permuted contracted axis": ("x[N,8,6]: MatMul(Reshape(T021(x), [-1,48]), w)", {"w": (48, 8)}, {}),
    "a contracted axis cut unevenly": (
        f"x[1,126,16,16] y[1,130,64,64]: Conv(Concat<axis=1>({ENLARGED}, y), w)",
        {"w": (32, 256, 1, 1)},
        {"target": "ort-cpu"},
    ),
    "padded heads": (f"x[2,64,64]: {attention('x', 15)}", projections(15), {"target": "tensorrt"}),
    "norm-bias": (
        f"x[2,8,64]: n = LayerNormalization(x, G[64], B[64]); {attention('n', 16)}",
        projections(16),
        {"target": "tensorrt", "force": ("norm-bias",)},
    ),
}


def dense_weights(shapes):
    return {name: dense(*shape, seed=ord(name)) for name, shape in shapes.items()}


def pruned_weights(shapes):
    return {name: pruned(weight, 0 if weight.ndim == 2 else 1) for name, weight in dense_weights(shapes).items()}


def outline(model):
    return ops(model), sorted(list(tensor.dims) for tensor in model.graph.initializer)


@pytest.mark.parametrize(("text", "shapes", "plan"), CASES.values(), ids=CASES)
def test_a_rewrite_that_would_fill_the_zeros_is_kept_for_dense_weights(text, shapes, plan):
    original = program(text, **pruned_weights(shapes))
    result = check(original, **plan)
    assert pruned_nonzeros(result) >= pruned_nonzeros(original) > 0
    control = check(program(text, **dense_weights(shapes)), **plan)
    assert outline(control) != outline(result)


@pytest.mark.parametrize("target", ["portable", "tensorrt", "ort-cpu"])
@pytest.mark.parametrize("case", ["merged", "a permuted contracted axis", "padded heads", "norm-bias"])
def test_sparsity_survives_with_every_pass_forced(case, target):
    text, shapes, _ = CASES[case]
    original = program(text, **pruned_weights(shapes))
    assert pruned_nonzeros(check(original, target=target, force=EVERYTHING)) >= pruned_nonzeros(original)


@pytest.mark.parametrize(
    ("text", "left"),
    [
        ("x[N,16]: Mul(MatMul(Mul(x, S[16]), w), T[8])", "MatMul"),
        ("x[N,16]: MatMul(x, w); MatMul(x, Neg(w))", "MatMul Split"),
        ("x[N,4,4]: MatMul(Reshape(x, [-1,16]), w)", "Reshape MatMul"),
    ],
)
def test_rewrites_that_keep_the_zeros_still_fire(text, left):
    result = check(program(text, w=pruned(dense(16, 8), 0)), left, force=("siblings",), skip=("split-weights",))
    assert pruned_nonzeros(result) >= 64


@pytest.mark.parametrize("weight", ["T10(t)", "Mul(V[16,64], mask)", "Cast<to=1>(half)"])
def test_a_weight_is_followed_through_the_folds_that_make_it(weight):
    v = pruned(dense(16, 64), 0)
    forms = {"t": v.T, "mask": (v != 0).astype(np.float32), "half": v.astype(np.float16)}
    result = check(program(f"x[N,16]: MatMul(MatMul(x, {weight}), W[64,8])", **forms), "MatMul MatMul")
    assert pruned_nonzeros(result) == v.size // 2


@pytest.mark.parametrize("matrix", [np.eye(16), np.eye(16)[::-1] * np.arange(1, 17), np.eye(16)[np.arange(16) // 2]])
def test_a_matrix_that_only_selects_is_not_pruned(matrix):
    check(program("x[N,16]: MatMul(MatMul(x, v), W[16,8])", v=matrix.astype(np.float32)), "MatMul")


def optimized_file(model, folder):
    onnx.save(model, folder / "model.onnx")
    run(editable := load(folder / "model.onnx"), Plan(), evaluate)
    return editable


@pytest.mark.parametrize("dtype", [TensorProto.INT8, TensorProto.INT4])
def test_quantized_weights_keep_their_order(tmp_path, dtype):
    levels = np.random.default_rng(0).integers(1, 8, (48, 1024))
    weight = pruned(levels, 0).astype(helper.tensor_dtype_to_np_dtype(dtype))
    text = "x[N,8,6]: MatMul(Reshape(T021(x), [-1,48]), DequantizeLinear(w, 0.01))"
    result = to_proto(optimized_file(program(text, opset=21, w=weight), tmp_path))
    (saved,) = (tensor for tensor in result.graph.initializer if tensor.data_type == dtype)
    assert numpy_helper.to_array(saved).tobytes() == weight.tobytes()
    assert ops(result) == {"Transpose": 1, "Reshape": 1, "DequantizeLinear": 1, "MatMul": 1}


def test_pruned_weights_are_found_in_a_file(tmp_path):
    model = program("x[N,64]: MatMul(MatMul(x, v), W[256,32])", v=pruned(dense(64, 256), 0))
    assert pruned_nonzeros(to_proto(optimized_file(model, tmp_path))) == 64 * 128


def test_dense_weights_are_not_read_to_move_them(tmp_path, monkeypatch):
    model = program("x[N,8,6]: MatMul(Reshape(T021(x), [-1,48]), W[48,1024])")
    read, array = [], Tensor.array
    monkeypatch.setattr(Tensor, "array", lambda tensor: read.append(tensor.size) or array(tensor))
    assert "Transpose" not in [node.op for node in optimized_file(model, tmp_path).graph.walk()]
    assert max(read) < 1024
