import numpy as np
import pytest

from onnxopt.runtime.comparison import Tolerance, compare, compare_outputs
from tests.examples import normal

X = normal(100)


def f32(*values):
    return np.array(values, np.float32)


def test_the_errors_are_absolute_relative_to_the_scale_and_cosine():
    difference = compare("y", f32(3, 4), f32(4, 3))
    assert (difference.agrees, difference.max_abs, difference.max_rel) == (False, 1, 0.25)
    assert difference.cosine == pytest.approx(24 / 25)
    assert difference.problem == "2 of 2 elements differ, by up to 1"


@pytest.mark.parametrize("scale", [1e-1, 1, 1e6])
def test_the_tolerance_follows_the_scale(scale):
    assert compare("y", X * scale, (X + 1e-5) * scale).agrees
    assert not compare("y", X * scale, (X + 1e-2) * scale).agrees


def test_the_tolerance_follows_the_type_and_the_precision_on_the_way():
    assert compare("y", X.astype("f2"), (X + 3e-3).astype("f2")).agrees
    assert not compare("y", X, X + 3e-3).agrees
    assert compare("y", X, X + 3e-3, Tolerance(precision="tf32")).agrees
    assert compare("y", X, X + 0.05, Tolerance(precision="int8")).agrees
    assert not compare("y", X, -X, Tolerance(precision="int8")).agrees
    assert not compare("y", X.astype("f8"), X.astype("f8") + 1e-6, Tolerance(precision="fp64")).agrees


def test_given_tolerances_override():
    assert compare("y", X, X + 0.5, Tolerance(atol=0.6)).agrees
    assert not compare("y", X, X + 1e-6, Tolerance(rtol=0, atol=0)).agrees
    differences = compare_outputs({"a": X, "b": X, "c": X}, {"a": X + 1, "b": X + 1}, None, {"a": Tolerance(atol=2)})
    assert [d.agrees for d in differences] == [True, False, False]


def test_a_mask_value_does_not_loosen_the_rest():
    assert not compare("y", f32(-1e9, 1, 2), f32(-1e9, 1, 3)).agrees


def test_all_but_zero_neither_alarms_nor_proves():
    difference = compare("y", X * 1e-7, -X * 1e-7)
    assert difference.agrees and not difference.conclusive
    assert not compare("y", X * 1e-7, X).agrees
    assert not compare("y", f32(), f32()).conclusive
    assert not compare("y", f32(np.nan), f32(np.nan)).conclusive


@pytest.mark.parametrize(
    ("expected", "same", "other"),
    [
        (f32(np.nan, np.inf, 1), f32(np.nan, np.inf, 1), f32(np.nan, -np.inf, 1)),
        (f32(1, 1), f32(1, 1), f32(1, np.nan)),
        (f32(1, 1), f32(1, 1), f32(1)),
        (f32(1), f32(1), np.ones(1)),
        (np.array([2**62]), np.array([2**62]), np.array([2**62 + 1])),
        (np.array([True]), np.array([True]), np.array([False])),
        (np.array(["a"], object), np.array(["a"]), np.array(["b"], object)),
        ([X, X], [X, X + 1e-6], [X]),
        ([X, X], [X, X], [X, -X]),
        ([{"a": 0.5, "b": 1.0}], [{"b": 1.0, "a": 0.5000001}], [{"a": 0.6, "b": 1.0}]),
        ({1: 0.5}, {1: 0.5}, {2: 0.5}),
        (None, None, X),
    ],
)
def test_every_kind_of_output(expected, same, other):
    assert compare("y", expected, same).agrees
    assert not (difference := compare("y", expected, other)).agrees and difference.problem
