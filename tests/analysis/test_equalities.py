"""Axes of one name get one symbol only where ONNX Runtime refuses them at different sizes."""

import itertools

import numpy as np
import onnxruntime
import pytest

from onnxopt.analysis.shapes import Shapes
from onnxopt.graph import from_proto
from onnxopt.symbolic import evaluate
from tests.passes.programs import program
from tests.support import check, parse, session

CHECKS_GATHER_ND = pytest.mark.skipif(
    onnxruntime.__version__.startswith("1.22."), reason="Its GatherND crashes the process on batches that differ."
)
ROWS_OF_A = "Concat<axis=0>(Shape<end=1>(a), [-1])"
FUSED = '<ir_version: 10, opset_import: ["" : 18, "com.microsoft" : 1]>'
EMBEDDING = f"""{FUSED} g (int32[N,3] a, int32[N,3] b, int32[N,3] c) => (float[?,?,?] y)
    <float[2,4] words = ?, float[3,4] places = ?, float[2,4] kinds = ?, float[4] gain = ?> {{
    y, lengths = com.microsoft.EmbedLayerNormalization(a, b, words, places, kinds, gain, gain, c)
}}"""
GROUPED = f"""{FUSED} g (float[1,1,48] a, float[1,1,N,16] b, float[1,1,N,16] c) => (float[?,?,?] y)
    <int32[1] last = {{0}}, int32 total = {{1}}> {{
    y, k, v = com.microsoft.GroupQueryAttention<num_heads = 1, kv_num_heads = 1>(a, "", "", b, c, last, total)
}}"""


def runs(model):
    """The size of each dynamic axis and the outputs, wherever the model runs."""
    runner = session(model)
    inputs = from_proto(model).graph.inputs
    declared = [value.info.type.tensor_type for value in inputs]
    for sizes in itertools.product((1, 2, 4), repeat=sum(bool(d.dim_param) for t in declared for d in t.shape.dim)):
        chosen = iter(sizes)
        shapes = [[d.dim_value or next(chosen) for d in tensor.shape.dim] for tensor in declared]
        dtypes = [np.float32 if tensor.elem_type == 1 else f"int{(tensor.elem_type - 5) * 32}" for tensor in declared]
        feed = {value.name: np.zeros(shape, dtype) for value, shape, dtype in zip(inputs, shapes, dtypes, strict=True)}
        try:
            yield shapes, runner.run(None, feed)
        except Exception:
            continue


@pytest.mark.parametrize(
    ("text", "count"),
    [
        ("a[N,4] b[N,4]: Concat<axis=1>(a, b)", 1),
        ("a[N,4] b[N,4]: Concat<axis=0>(a, b)", 2),
        ("a[N,4] b[N,4]: Add(a, b)", 2),
        ("a[N,4] b[N,4]: unused = Concat<axis=1>(a, b); Add(a, b)", 2),
        ("a[4,N] b[N,4]: MatMul(a, b)", 1),
        ("a[N,4] b[N,4]: Gemm<transA=1>(a, b)", 1),
        ("a[N,2,4] b[N,4,2]: MatMul(a, b)", 2),
        pytest.param("a[N,3,4] int64 b[N,2,1]: GatherND<batch_dims=1>(a, b)", 2, marks=CHECKS_GATHER_ND),
        ("a[N,1,3,3] b[N,2,2,2]: GridSample(a, b)", 1),
        ("a[3,N,4] b[1,N,2]: y, h = GRU<hidden_size=2>(a, W[1,6,4], R[1,6,2], , , b); h", 1),
        ("a[N,4] b[N,4] c[N,4]: Concat<axis=1>(Add(a, b), c)", 3),
        (f"a[N,4] b[N,4]: MatMul(Reshape(Add(a, b), {ROWS_OF_A}), W[4,4])", 2),
        (f"a[N,4] b[N,4]: Reshape(Add(a, b), {ROWS_OF_A})", 2),
        (f"a[N,4] b[N,4] c[N,4]: s = Add(a, b); Concat<axis=1>(s, c); MatMul(Reshape(s, {ROWS_OF_A}), W[4,4])", 2),
        ("a[3,4] int64 b[N,4] c[N,4]: ScatterElements(a, b, c)", 1),
        (EMBEDDING, 1),
        (GROUPED, 1),
    ],
)
def test_the_symbols_hold_in_every_run(text, count):
    proto = parse(text) if text.startswith(FUSED) else program(text)
    Shapes(model := from_proto(proto))
    assert len({dim for value in model.graph.inputs for dim in value.shape if not isinstance(dim, int)}) == count
    accepted = list(runs(proto))
    assert accepted
    for shapes, outputs in accepted:
        sizes = {}
        for value, shape in zip(model.graph.inputs, shapes, strict=True):
            for dim, size in zip(value.shape, shape, strict=True):
                assert sizes.setdefault(str(dim), size) == size
        for value, array in zip(model.graph.outputs, outputs, strict=True):
            assert (
                tuple(evaluate(dim, lambda atom, sizes=sizes: sizes[atom.name]) for dim in value.shape) == array.shape
            )


def test_a_reshape_can_prove_that_a_broadcast_changes_nothing():
    Shapes(model := from_proto(program(f"a[N,4] b[N,4]: s = Add(a, b); s; MatMul(Reshape(s, {ROWS_OF_A}), W[4,4])")))
    assert model.graph.outputs[0].shape == model.graph.inputs[0].shape


def test_an_inlined_branch_proves_sizes_equal_in_the_same_run():
    text = """g (float[N,4] a, float[N,4] b) => (float[?,?] y, float[?,?] z) <bool yes = {1}> {
        y = If(yes) <
            then_branch = t () => (float[?,?] joined) { joined = Concat<axis=1>(a, b) },
            else_branch = e () => (float[?,?] same) { same = Identity(a) }
        >
        size = Shape(b)
        expanded = Expand(a, size)
        z = Neg(expanded)
    }"""
    check(text, "Concat Neg")
