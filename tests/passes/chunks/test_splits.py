"""Splits are made from Slices and Gathers, and cancel against Concats."""

import pytest

from tests.passes.programs import leaves

PARTS = "x[N,6]: a, b, c = Split<axis=1>(x, [1,2,3])"


@pytest.mark.parametrize(
    ("text", "left"),
    [
        ("x[N,6]: Slice(x, [0], [2], [1]); Slice(x, [2], [99], [-1])", "Split"),
        ("x[N,6]: Slice(x, [-1], [6], [1]); Slice(x, [0], [-1], [1])", "Split"),
        ("x[N,4]: Gather<axis=1>(x, [0,1]); Gather<axis=1>(x, [2,3])", "Split"),
        ("x[N,2,4]: Gather<axis=1>(x, 0); Gather<axis=1>(x, -1)", "Reshape Split"),
        (f"{PARTS}; Relu(Concat<axis=1>(a, b, c))", "Relu"),
        (f"{PARTS}; Concat<axis=1>(a, b); c", "Split"),
        (f"{PARTS}; Concat<axis=1>(Neg(c), a, b)", "Split Neg Concat"),
        ("x[N,2] y[N,3]: a, b = Split<axis=1>(Concat<axis=1>(x, y), [2,3]); Relu(a); Neg(b)", "Relu Neg"),
        ("x[N,2] y[N,3]: a, b, c = Split<axis=1>(Concat<axis=1>(x, y), [2,1,2]); Relu(a); b; c", "Relu Split"),
        ("x[N,2] y[N,3]: Concat<axis=1>(x, Concat<axis=-1>(y, x))", "Concat"),
        (f"{PARTS}; d, e = Split<axis=1>(c, [1,2]); a; b; d; e", "Split"),
        ("x[4,3]: a, b = Split(x, [2,2]); Concat<axis=0>(Unsqueeze(a, [0]), Unsqueeze(b, [0]))", "Reshape"),
        (f"{PARTS}; Tanh(a); Tanh(b); Tanh(c)", "Tanh Split"),
        (f"{PARTS}; Concat<axis=1>(Mul(a, 2.0), Mul(b, 2.0), Mul(c, 2.0))", "Mul"),
    ],
)
def test_fires(text, left):
    leaves(text, left)


@pytest.mark.parametrize(
    ("text", "left"),
    [
        ("x[N,6]: Slice(x, [0], [3], [1]); Slice(x, [2], [6], [1])", "Slice Slice"),
        ("x[N,6]: Slice(x, [0], [2], [1]); Slice(x, [3], [6], [1])", "Slice Slice"),
        ("x[N,6]: Slice(x, [0], [2], [0]); Slice(x, [2], [99], [0])", "Slice Slice"),
        ("x[N,4]: Gather<axis=1>(x, [1,0]); Gather<axis=1>(x, [2,3])", "Gather Gather"),
        (f"{PARTS}; Concat<axis=1>(b, a, c)", "Split Concat"),
        (f"{PARTS}; Concat<axis=1>(a, b); a; c", "Split Concat"),
        ("x[N,2] y[N,3]: a, b = Split<axis=1>(Concat<axis=1>(x, y), [3,2]); a; b", "Concat Split"),
        ("x[2,2] y[2,4]: Concat<axis=0>(y, Concat<axis=1>(x, x))", "Concat Concat"),
        ("x[4,4]: a, b = Split(x, [2,2]); c, d = Split<axis=1>(a, [1,3]); b; c; d", "Split Split"),
        (f"{PARTS}; Tanh(a); Tanh(b); Relu(c)", "Split Tanh Tanh Relu"),
        (f"{PARTS}; Mul(a, 2.0); Mul(b, 2.0); Mul(c, 3.0)", "Split Mul Mul Mul"),
    ],
)
def test_refuses(text, left):
    leaves(text, left)
