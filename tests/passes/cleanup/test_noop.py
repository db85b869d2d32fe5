import itertools

import pytest

from tests.passes.cleanup.support import cleaned
from tests.support import ops

CONSTANTS = """float one = {1}, float zero = {0}, float minus = {-0.0}, float[4] ones = {1,1,1,1}, bool yes = {1},
    float[4] nearly = {1,1,2,1}, float[2,1] tall = {1,1}, float[0,4] none = {}, int64[1] z = {0}, int64[1] u = {1},
    int64[1] m = {-1}, int64[1] far = {9223372036854775807}, int64[1] back = {-9223372036854775807},
    int64[1] nine = {9}, int64[4] still = {0,0,0,0}, int64[4] shift = {0,1,0,-1}, int64[2] once = {1,1},
    int64[4] all = {0,1,2,3}, int64[4] mixed = {0,2,1,3}"""


@pytest.mark.parametrize(
    "body",
    [
        "t = Identity(x)", "t = Dropout(x)", "t = Cast<to=1>(x)", "t = CastLike(x, one)", "t = Concat<axis=0>(x)",
        "t = Concat<axis=0>(none, x)", "t = Split<num_outputs=1>(x)", "t = Sum(x)", "t = Mul(one, x)",
        "t = Mul(x, ones)", "t = Div(x, one)", "t = Pow(x, one)", "t = Sub(x, zero)", "t = Add(x, minus)",
        "t = Where(yes, x, zero)", "n = Neg(x) t = Neg(n)", "d = Cast<to=11>(x) t = Cast<to=1>(d)",
        "t = Slice(x, z, far)", "t = Slice(x, z, nine, u)", "t = Pad(x, still)", "t = Tile(x, once)",
        "t = Gather<axis=1>(x, all)", "t = ReduceSum<noop_with_empty_axes=1>(x)",
        "s = Shape(x) k = ConstantOfShape<value=float[1]{1}>(s) t = Mul(x, k)",
        "q = SequenceConstruct(x, x) i = Constant<value_int=-1>() t = SequenceAt(q, i)",
    ],
)  # fmt: skip
def test_removed(body):
    cleaned(f"{body} y = Tanh(t)", "Tanh", CONSTANTS)


@pytest.mark.parametrize(
    ("body", "left"),
    [
        ("y = Add(x, zero)", "Add"), ("y = Sub(x, minus)", "Sub"), ("y = Sub(zero, x)", "Sub"),
        ("y = Div(one, x)", "Div"), ("y = Mul(x, nearly)", "Mul"), ("y = Slice(x, z, nine)", "Slice"),
        ("y = Slice(x, m, back, u, m)", "Slice"), ("y = Pad(x, shift)", "Pad"),
        ("y = Gather<axis=1>(x, mixed)", "Gather"), ("h = Cast<to=10>(x) y = Cast<to=1>(h)", "Cast Cast"),
        ("y = ReduceSumSquare<noop_with_empty_axes=1>(x)", "ReduceSumSquare"),
        ("r = ReduceMax(x, z) y = Mul(r, tall)", "ReduceMax Mul"),
        ("t, mask = Dropout(x) f = Cast<to=1>(mask) y = Mul(t, f)", "Dropout Cast Mul"),
    ],
)  # fmt: skip
def test_kept(body, left):
    cleaned(body, left, CONSTANTS)


@pytest.mark.parametrize(("source", "middle", "target", "casts"), [
    ("int32", 7, 1, 1), ("bool", 1, 7, 1), ("int64", 6, 1, 2), ("int64", 11, 6, 2),
    ("int8", 13, 1, 2), ("float", 9, 7, 2),
])  # fmt: skip
def test_cast_chains(source, middle, target, casts):
    name = {1: "float", 6: "int32", 7: "int64"}[target]
    cleaned(f"t = Cast<to={middle}>(x) y = Cast<to={target}>(t)", "Cast " * casts, "", f"{source}[N] x", f"{name}[N] y")


def test_and_with_true():
    cleaned("t = And(yes, x) y = Not(t)", "Not", CONSTANTS, "bool[N] x", "bool[N] y")


@pytest.mark.parametrize("size", ["7", "N"])
def test_slice_of_slice(size):
    ranges = [(1, 6, 1), (2, 99, 2), (-3, -1, 1), (-1, -99, -2), (4, 2, 1)]
    for (a, b, c), (d, e, f) in itertools.product(ranges, repeat=2):
        numbers = ", ".join(f"int64[1] {n} = {{{v}}}" for n, v in zip("abcdefz", (a, b, c, d, e, f, 0), strict=True))
        body = "t = Slice(x, a, b, z, c) y = Slice(t, d, e, z, f)"
        result = cleaned(body, None, numbers, f"float[{size},2] x", at=[(n,) for n in (0, 1, 3, 7, 12)])
        assert ops(result)["Slice"] == 1 or (size == "N" and min(a, b, c, d, e, f) < 0)


def test_slices_of_different_axes_merge_unless_the_first_is_read():
    body = "t = Slice(x, z, m, z) s = Slice(t, u, far, u) "
    cleaned(body + "y = Neg(s)", "Slice Neg", CONSTANTS)
    cleaned(body + "y = Concat<axis=1>(s, t)", "Slice Slice Concat", CONSTANTS)


def test_indexed_sequence_becomes_split():
    body = "q = SplitToSequence<axis={}, keepdims=0>(x) a = SequenceAt(q, i) b = SequenceAt(q, j) y = Sub(a, b)"
    indices = "int64 i = {0}, int64 j = {-1}"
    cleaned(body.format(1), "Split Squeeze Squeeze Sub", indices, outputs="float[?] y")
    cleaned(body.format(0), "SplitToSequence SequenceAt SequenceAt Sub", indices, outputs="float[?] y")
