"""The normal form, held against NumPy on random chains."""

import math
import random

import numpy as np
import pytest

from onnxopt.layout import Shuffle
from onnxopt.layout.shuffle import decompose, factorize, refine
from onnxopt.symbolic import symbol


def regrouped(rng, size):
    shape = []
    while size > 1:
        shape.append(rng.choice([d for d in range(1, size + 1) if not size % d]))
        size //= shape[-1]
    return tuple(shape)


def random_chain(seed):
    """An array, what a few reshapes and transposes make of it, their normal form, and how many were transposes."""
    rng = random.Random(seed)
    size = rng.choice([8, 24, 36, 60, 64])
    x = y = np.arange(size).reshape(regrouped(rng, size))
    total, transposes = Shuffle.identity(x.shape), 0
    for _ in range(rng.randint(1, 6)):
        if rng.random() < 0.5:
            perm = tuple(rng.sample(range(y.ndim), y.ndim))
            total, y, transposes = total.then(Shuffle.transpose(y.shape, perm)), y.transpose(perm), transposes + 1
        else:
            shape = regrouped(rng, size)
            total, y = total.then(Shuffle.reshape(y.shape, shape)), y.reshape(shape)
    return x, y, total, transposes


CHAINS = [random_chain(seed) for seed in range(1000)]


def test_the_normal_form_does_what_the_chain_does_with_no_more_transposes():
    for x, y, total, transposes in CHAINS:
        np.testing.assert_array_equal(total.apply(x), y)
        assert len(total.steps) <= transposes


def test_the_inverse_cancels():
    for x, y, total, _ in CHAINS:
        np.testing.assert_array_equal(total.inverse().apply(y), x)
        assert total.then(total.inverse()).is_identity


def test_one_step_always_moves_something():
    for x, y, total, _ in CHAINS:
        if len(total.steps) < 2:
            assert np.array_equal(x.ravel(), y.ravel()) == (not total.steps)


def test_spelling_it_out_gives_the_same():
    for x, y, total, _ in CHAINS:
        for perm, shape in decompose(total):
            x = x.reshape(shape) if perm is None else x.transpose(perm)
            assert x.shape == shape
        np.testing.assert_array_equal(x, y)


@pytest.mark.parametrize(
    ("target", "perm"), [((5, 4, 1, 3), (0, 3, 1, 2)), ((1, 4, 1, 3), (0, 3, 1, 2)), ((1, 4, 3), (0, 2, 1))]
)
def test_an_inner_unit_axis_moves_with_the_axis_after_it(target, perm):
    batch = target[0]
    swapped = Shuffle.transpose((batch, 3, 4), (0, 2, 1))._replace(target=target)
    assert decompose(swapped)[-1] == (perm, target)


def test_a_unit_axis_keeps_its_place_where_whole_rows_move():
    swapped = Shuffle.transpose((3, 4, 5), (1, 0, 2))._replace(target=(4, 1, 3, 5))
    assert decompose(swapped)[-1].perm == (2, 1, 0, 3)


def test_the_factors_make_both_shapes():
    factorized = [(total, found) for *_, total, _ in CHAINS if (found := factorize(total))]
    assert len(factorized) > 500
    for total, (splits, groups) in factorized:
        assert tuple(map(math.prod, splits)) == total.source
        assert tuple(math.prod(splits[axis][k] for axis, k in group) for group in groups) == total.target


N, M = symbol("N"), symbol("M")


@pytest.mark.parametrize(
    ("a", "b", "factors"),
    [((N * 6,), (N, 2, 3), (N, 2, 3)), ((N, M), (N * M,), (N, M)), ((6, 4), (4, 6), None), ((N, 2), (2, N), None)],
)
def test_a_dimension_splits_only_where_divisibility_is_proven(a, b, factors):
    assert (refine(a, b) or [None])[0] == factors
