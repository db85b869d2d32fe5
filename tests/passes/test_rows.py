"""f(x, y)[i] -> f(x[i], y[i])."""

import numpy as np
import pytest

from tests.passes.programs import program
from tests.support import SHUFFLES, check, session

SELECTIONS = ("Slice", "Gather", "GatherElements", "GatherND")
NOT_WORK = (*SHUFFLES, *SELECTIONS, "Shape")
NONEMPTY = [(3, 5), (2, 2), (2, 7)]
WITH_EMPTY = [*NONEMPTY, (1, 1), (1, 3), (0, 4), (2, 0)]
LONG = {"N": 4, "T": 4096}
MLP = "Tanh(MatMul(x, W[16,16]))"
ATTENTION = (
    "h = LayerNormalization(x, G[32], B[32]);"
    "q = T0213(Reshape(MatMul(h, Q[32,32]), [0,0,2,16]));"
    "k = T0231(Reshape(MatMul(h, K[32,32]), [0,0,2,16]));"
    "v = T0213(Reshape(MatMul(h, V[32,32]), [0,0,2,16]));"
    "a = Reshape(T0213(MatMul(Softmax(Add(MatMul(q, k), m)), v)), [0,0,32]);"
    "y = Add(x, MatMul(a, O[32,32])); z = Add(y, Tanh(MatMul(y, W[32,32])))"
)
TOP = "v, i = TopK<axis=1>(s, [2])"


def on_all_rows(text, at=NONEMPTY, opset=18):
    """The operators that still compute rows which a selection then drops."""
    result = check(program(text, opset), at=at, target="ort-cpu", passes=("rows", "dce"), sizes=LONG)
    producers = {name: node for node in result.graph.node for name in node.output}
    above = [node.input[0] for node in result.graph.node if node.op_type in SELECTIONS]
    found = {}
    for name in above:
        if (node := producers.get(name)) and node.op_type != "Shape":
            found[node.output[0]] = node.op_type
            above += node.input[:1] if node.op_type in NOT_WORK else node.input
    return sorted(op for op in found.values() if op not in NOT_WORK)


@pytest.mark.parametrize(
    "text",
    [
        f"x[N,T,16]: Gather<axis=1>({MLP}, 0)",
        f"x[N,T,16]: Gather<axis=-2>({MLP}, [-1,0,-1])",
        f"x[N,T,16] int64 i[2,2]: Gather<axis=1>({MLP}, Neg(i))",
        f"x[N,T,16]: Gather<axis=2>({MLP}, [3,-2])",
        f"x[N,T,16]: Slice({MLP}, [-1,2], [9999999999,-1], [1,2])",
        "x[N,T,16] y[N,T,1]: Concat<axis=2>(x, y); Gather<axis=1>(Softmax(Mul(Add(x, W[16]), y)), -1)",
        "x[N,16,T]: Gather<axis=1>(Exp(T021(ReduceSum(Exp(x), [1]))), -1)",
        "x[N,T,16]: a, b = Split<axis=2>(Exp(x), [8,8]); Gather<axis=1>(Concat<axis=2>(Neg(b), a), 1)",
        "x[4,256,16]: Gather<axis=1>(Reshape(Gemm(Reshape(x, [-1,16]), W[16,16], B[16]), [4,256,16]), -1)",
        "x[N,16,32,32]: Gather<axis=2>(Reshape(Conv(x, W[16,16,1,1]), [0,16,1024]), [9,-1])",
        'x[2,T,16]: Gather<axis=1>(Einsum<equation="ntc,cd->ntd">(x, W[16,16]), 0)',
        f"x[N,T,16] int64 i[3]: Gather(Flatten<axis=2>({MLP}), Neg(i))",
        f"x[N,T,16] int64 i[3,2]: GatherND({MLP}, Neg(i))",
        "x[16,N,T] int64 i[3,2]: GatherND(T120(Exp(Softmax<axis=0>(x))), Neg(i))",
        f"x[N,T,16] int64 i[N,2,1]: Concat<axis=1>(Flatten(x), Cast<to=1>(Flatten(i)));"
        f"GatherND<batch_dims=1>({MLP}, Neg(i))",
        f"x[N,T,16]: s = ReduceMax(x, [2]); {TOP}; GatherElements<axis=1>({MLP}, Expand(i, [1,1,16]))",
        f"x[1,T,16] s[1,T,1]: {TOP}; GatherElements<axis=1>({MLP}, Tile(i, [1,1,16]))",
        f"x[T,N,16]: s = T102(ReduceMax(x, [2])); {TOP}; GatherElements({MLP}, Expand(T102(i), [1,1,16]))",
        f"x[N,4,T] a[4,T]: Concat<axis=0>(Flatten<axis=2>(x), a); s = T021(ReduceMax(x, [1])); {TOP};"
        "GatherElements<axis=1>(T021(Mul(Exp(x), a)), Expand(i, [1,1,4]))",
    ],
)
def test_a_selection_goes_to_the_top(text):
    assert on_all_rows(text) == []


@pytest.mark.parametrize("opset", [9, 13, 18])
@pytest.mark.parametrize(("start", "end"), [(-1, 9999999999), (0, 1), (2, 4), (-3, -2)])
def test_a_slice_is_clamped_as_before(start, end, opset):
    cut = f"Slice<starts=[{start}], ends=[{end}], axes=[1]>(y)" if opset < 10 else f"Slice(y, [{start}], [{end}], [1])"
    assert on_all_rows(f"x[N,T,16]: y = Softmax<axis=2>({MLP}); {cut}", WITH_EMPTY, opset) == []


def test_no_index_at_all():
    model = program(f"x[N,T,16] int64 i[K]: Gather<axis=1>({MLP}, i)")
    result = check(model, at=[(2, 5, 0), (0, 5, 3), (2, 0, 0)], target="ort-cpu", sizes={"N": 1, "T": 512, "K": 2})
    assert [node.op_type for node in result.graph.node] == ["Gather", "MatMul", "Tanh"]


def test_an_index_out_of_range_still_fails():
    result = check(program(f"x[N,T,16] int64 i[1]: Gather<axis=1>({MLP}, i)"), at=NONEMPTY, target="ort-cpu")
    with pytest.raises(Exception, match="out of data bounds"):
        session(result).run(None, {"x": np.zeros((1, 4, 16), np.float32), "i": np.array([4])})


@pytest.mark.parametrize("inputs", ["m[N,1,T,T]: Concat<axis=3>(m, Unsqueeze(x, [1]));", "m[N,1,1,T]:"])
def test_only_the_keys_and_values_of_a_block_need_all_rows(inputs):
    assert on_all_rows(f"x[N,T,32] {inputs} {ATTENTION}; Gather<axis=1>(z, -1)") == ["LayerNormalization"]


def test_the_shape_of_all_rows_is_read_from_above():
    text = "x[N,T,16]: p = Pad(x, [0,1,0,0,1,0], 0., [0,1,2]); y = Exp(p); Shape(y); Gather<axis=1>(y, 0)"
    assert on_all_rows(text) == ["Pad"]


@pytest.mark.parametrize(
    ("text", "left"),
    [
        ("x[N,T,16]: y = Exp(x); y; Gather<axis=1>(Tanh(y), 0)", "Exp"),
        ("x[N,T,16]: Gather<axis=1>(Softmax<axis=1>(x), 0)", "Softmax"),
        ("x[N,T,16]: Gather<axis=1>(CumSum(x, 1), -1)", "CumSum"),
        ("x[N,16,T]: Gather<axis=2>(InstanceNormalization(x, G[16], B[16]), 0)", "InstanceNormalization"),
        ("x[N,16,T]: Gather<axis=2>(Conv<pads=[1,1]>(x, W[16,16,3]), 0)", "Conv"),
        ("x[N,T,16]: e = Exp(x); Gather<axis=1>(MatMul(e, T021(e)), 0)", "Exp"),
        ("x[N,T,16]: Gather<axis=1>(Concat<axis=1>(Exp(x), x), -1)", "Concat Exp"),
        ("x[T,16] y[N,16]: Gather(Add(x, Slice(y, [0], [1], [0])), 0)", "Add"),
        ("x[60,400]: Gather<axis=1>(Reshape(Softmax(x), [400,60]), 0)", "Softmax"),
        ("x[2,16]: Gather(Exp(x), [0,1,1])", "Exp"),
        ("x[T,16] int64 i[2,16]: GatherElements(Softmax(x), i)", "Softmax"),
        ("x[T,16] int64 i[2,1]: GatherElements(Softmax(x), Expand(i, [2,8]))", "Softmax"),
        ("x[T,N] int64 i[2,1]: GatherND(Softmax(x), i)", "Softmax"),
        ("x[T,16] int64 i[2]: Gather<axis=1>(MatMul(x, W[16,64]), i)", "MatMul"),
        ("x[N,T,16] y[N,1,16] int64 i[3,2]: GatherND(Add(x, y), Neg(i))", "Add"),
        (
            "x[T,16]: Gather(Exp(DequantizeLinear(QuantizeLinear(x, 0.1), 0.1)), 0)",
            "DequantizeLinear Exp QuantizeLinear",
        ),
    ],
)
def test_what_needs_all_rows_stays(text, left):
    assert on_all_rows(text) == left.split()
