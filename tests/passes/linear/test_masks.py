import pytest

from tests.passes.programs import leaves
from tests.support import SIZES, ops

INPUTS = "q[B,4,S,8]"
LENGTH = "n = Gather(Shape(q), 2); r = Range(0, n, 1); s = MatMul(q, T0132(q))"
ONES = "Unsqueeze(ConstantOfShape<value=int64[1] {1}>(Gather(Shape(q), [0,2])), [1,2])"
EMPTY_MASKS = [
    "Add(s, ConstantOfShape(Shape(s)))",
    f"Add(Mul(Sub(1.0, Cast<to=1>({ONES})), -1e9), s)",
    "Add(s, Where(GreaterOrEqual(Unsqueeze(r, [1]), 0), 0.0, -inf))",
    "Where(Less(r, n), s, -inf)",
    "Where(Greater(r, Add(r, n)), -inf, s)",
]


@pytest.mark.parametrize("masked", EMPTY_MASKS)
def test_a_mask_that_hides_nothing_goes(masked):
    leaves(f"{INPUTS}: {LENGTH}; Softmax({masked})", "Transpose MatMul Softmax", at=[*SIZES, (2, 0), (0, 2)])


@pytest.mark.parametrize(
    "masked",
    [
        "Add(s, Where(Greater(r, 0), 0.0, -9.0))",
        "Where(Less(r, Sub(n, 1)), s, -9.0)",
        "Where(LessOrEqual(r, Unsqueeze(r, [1])), s, -inf)",
        "Add(s, ConstantOfShape([2,1,1,1,1]))",
    ],
)
def test_a_mask_that_may_hide_or_broadcast_stays(masked):
    assert ops(leaves(f"{INPUTS}: {LENGTH}; Softmax({masked})")).keys() & {"Add", "Where", "Expand"}


def test_zeros_stay_where_their_sign_shows():
    assert ops(leaves(f"{INPUTS}: {LENGTH}; {EMPTY_MASKS[1]}"))["Add"] == 1


def layers(count, addends, inputs="bias[B,4,S,S] mask[B,1,1,S]"):
    steps = [f"q{i + 1} = MatMul(Softmax({addends.format(f'MatMul(q{i}, k)')}), v)" for i in range(count)]
    return f"q0[B,4,S,8] k[B,4,8,S] v[B,4,S,8] {inputs}: {'; '.join(steps)}; q{count}"


def test_layers_share_one_sum():
    assert ops(leaves(layers(3, "Add(mask, Add({}, bias))"), target="ort-cpu"))["Add"] == 4


def test_small_addends_meet_first_across_a_reshape():
    scores = "Add(Reshape(Add(MatMul(q, k), bias), [32,4,3,16,16]), mask)"
    inputs = "q[128,3,16,8] k[128,3,8,16] bias[1,3,16,16] mask[4,1,16,16]"
    result = leaves(f"{inputs}: Softmax({scores})", target="ort-cpu")
    assert any("mask" in node.input and node.output[0] != result.graph.node[-1].input[0] for node in result.graph.node)


def test_a_large_positive_addend_keeps_its_place():
    result = leaves(layers(3, "Add(Add({}, mask), 1e4)", "mask[B,1,1,S]"), passes=["masks"])
    assert ops(result)["Add"] == 6
