"""Random expressions are held against plain integer arithmetic at every small size."""

import itertools
import operator
import random

import pytest

from onnxopt import symbolic
from onnxopt.symbolic import bounds, broadcast, divide_exactly, equal, evaluate, less_equal, symbol, unknown

N, M = symbol("N"), symbol("M")
POINTS = list(itertools.product((0, 1, 2, 3, 7, 12), repeat=2))
OPERATIONS = [
    (operator.add, operator.add),
    (operator.sub, operator.sub),
    (operator.mul, operator.mul),
    (symbolic.minimum, min),
    (symbolic.maximum, max),
]


def values(dim):
    return [evaluate(dim, {N.atom: n, M.atom: m}.__getitem__) for n, m in POINTS]


def expression(rng, depth):
    """A dimension, and its value at each point by plain arithmetic."""
    if not depth or rng.random() < 0.15:
        leaf = rng.choice([N, M, rng.randint(-4, 6)])
        return leaf, [n if leaf == N else m if leaf == M else leaf for n, m in POINTS]
    a, xs = expression(rng, depth - 1)
    b, ys = expression(rng, depth - 1)
    if rng.random() < 0.3:
        if 0 in ys:
            b = rng.choice([2, 3, 4, -2])
            ys = [b] * len(POINTS)
        return symbolic.floor_divide(a, b), list(map(operator.floordiv, xs, ys))
    exact, plain = rng.choice(OPERATIONS)
    return exact(a, b), list(map(plain, xs, ys))


def pairs(seed, count=150):
    rng = random.Random(seed)
    return [(*expression(rng, rng.randint(1, 3)), *expression(rng, rng.randint(0, 2))) for _ in range(count)]


@pytest.mark.parametrize("seed", range(4))
def test_simplification_bounds_and_comparisons_are_sound(seed):
    for a, xs, b, ys in pairs(seed):
        assert values(a) == xs, a
        low, high = bounds(a)
        assert low <= min(xs) and max(xs) <= high, a
        for compare, plain in ((less_equal, operator.le), (equal, operator.eq)):
            answer = compare(a, b)
            assert answer is None or set(map(plain, xs, ys)) == {answer}, (a, b)


@pytest.mark.parametrize("seed", range(4))
def test_broadcast_is_right_wherever_the_sizes_broadcast(seed):
    for a, xs, b, ys in pairs(seed):
        for x, y, result in zip(xs, ys, values(broadcast(a, b)), strict=True):
            if min(x, y) >= 0 and (x == y or 1 in (x, y)):
                assert result == (y if x == 1 else x), (a, b)


def test_exact_division_undoes_multiplication():
    for a, _, b, _ in pairs(0):
        assert b == 0 or divide_exactly(a * b, b) == a


def test_equal_polynomials_are_equal():
    assert (N + 1) * (M - 1) == M * N + M - N - 1
    assert N - N == 0 and isinstance(N - N, int)
    assert (N // 2) // 3 == N // 6
    assert (4 * N + 2) // 2 == 2 * N + 1


def test_what_is_proven_and_what_is_not():
    assert less_equal(N // 2, N) and less_equal(symbolic.minimum(N, M), N)
    assert less_equal(1, N) is None and equal(N, M) is None and equal(unknown(), unknown()) is None
    assert broadcast(N, symbolic.minimum(N, 512)) == N and broadcast(N, M) not in (N, M)
