"""The solver and the reading of dimensions' names, without a model."""

import itertools
import random

import numpy as np
import pytest

from onnxopt.sizing import Constraint, Relation, Role, SizeSpace, Strength, size_of
from onnxopt.sizing.inputs import read_expression
from onnxopt.symbolic import floor_divide, symbol

A, B, C = map(symbol, "abc")
LENGTHS = dict.fromkeys("abc", Role.LENGTH)


def random_constraint(rng):
    def side():
        x, y = rng.sample([A, B, C], 2)
        return rng.choice(
            [x, x + y, x * rng.randint(2, 3), floor_divide(x, 2) * 2, x + rng.randint(1, 4), rng.randint(1, 9)]
        )

    return Constraint(rng.choice(list(Relation)), side(), side())


@pytest.mark.parametrize("seed", range(40))
def test_it_finds_a_solution_wherever_enumeration_does(seed):
    rng = random.Random(seed)
    bounds = [Constraint(Relation.AT_MOST, dim, 10) for dim in (A, B, C)]
    constraints = [each for each in (random_constraint(rng) for _ in range(3)) if each.symbols]
    space = SizeSpace(LENGTHS, bounds + constraints)
    every = (dict(zip("abc", sizes, strict=True)) for sizes in itertools.product(range(1, 11), repeat=3))
    is_solvable = any(all(each.holds(sizes) for each in constraints) for sizes in every)
    found = space.near({"a": 4, "b": 5, "c": 6})
    assert all(each.holds(found) for each in space.constraints) == is_solvable


def test_the_nearest_size_is_chosen_and_a_fixed_one_stays():
    space = SizeSpace(
        LENGTHS, [Constraint(Relation.EQUAL, A, floor_divide(A, 32) * 32), Constraint(Relation.EQUAL, C, A + B)]
    )
    assert space.near({"a": 100, "b": 5, "c": 1}) == {"a": 96, "b": 5, "c": 101}
    assert space.near({"a": 100, "b": 5}, fixed={"c": 70}) == {"a": 64, "b": 6, "c": 70}


def test_a_weaker_constraint_gives_way():
    declared = Constraint(Relation.EQUAL, A, B + 1, Strength.DECLARED)
    assert SizeSpace(LENGTHS, [declared]).near({"b": 7})["a"] == 8
    assert SizeSpace(LENGTHS, [declared, Constraint(Relation.EQUAL, A, B)]).near({"b": 7}, {"b": 7})["a"] == 7


def test_a_size_far_from_the_preferred_one_is_found():
    space = SizeSpace({"a": Role.LENGTH}, [Constraint(Relation.EQUAL, floor_divide(A, 160), 3000)])
    assert space.typical() == {"a": 480_000}


def test_a_search_with_no_solution_seldom_looks_far():
    far_searches = []

    class Counted(Constraint):
        def holds(self, sizes):
            result = super().holds(sizes)
            if np.size(result) > 100_000:
                far_searches.append(sizes)
            return result

    SizeSpace(LENGTHS, [Counted(Relation.EQUAL, 2 * A, 2 * B + 1)]).near({})
    assert 0 < len(far_searches) < 50


def test_sizes_shrink_until_the_largest_tensor_fits():
    space = SizeSpace({"a": Role.LENGTH}, tensor_bytes=[A * A * A * 4096])
    assert space.typical() == {"a": 32}


@pytest.mark.parametrize(
    ("text", "size"), [("a + b", 17), (" a+1", 13), ("floor(a/4) * b", 15), ("(a - 1)//2 + 1", 6), ("2*a", 24)]
)
def test_a_name_is_read_as_arithmetic(text, size):
    assert size_of(read_expression(text, "ab"), {"a": 12, "b": 5}) == size


@pytest.mark.parametrize(
    "text", ["a + z", "a ** 9999999", "a / 0", "exit()", "a.real", "1.5 * a", "a +", "\0", "(" * 500]
)
def test_any_other_name_is_only_a_name(text):
    assert read_expression(text, "ab") is None
