import numpy as np
import pytest

from onnxopt.data.generator import InputGenerator
from onnxopt.data.meaning import declared_space
from onnxopt.data.ranges import read_ranges
from onnxopt.data.specs import InputSpec
from onnxopt.errors import InputError
from onnxopt.targets.tensorrt.runtime.profiles import covering, widened

SPECS = [InputSpec("x", np.dtype("f"), ("N", "T", 3)), InputSpec("size", np.dtype("int64"), (2,))]
FEEDS = [
    {"x": np.zeros((2, 5, 3), "f"), "size": np.array([4, 9])},
    {"x": np.zeros((1, 7, 3), "f"), "size": np.array([6, 8])},
]


def profile(shapes=(None, None, None), dims=None):
    return widened(covering(FEEDS), InputGenerator(SPECS, declared_space(SPECS)), read_ranges(SPECS, shapes, dims))


def test_covers_every_feed_and_is_tuned_for_the_first():
    assert profile().shapes == {"x": ((1, 5, 3), (2, 5, 3), (2, 7, 3)), "size": ((2,), (2,), (2,))}
    assert profile().values == {"size": ((4, 8), (4, 9), (6, 9))}


def test_a_range_replaces_only_its_own_dimension():
    assert profile(dims={"N": (1, 8, 32)}).shapes["x"] == ((1, 5, 3), (8, 5, 3), (32, 7, 3))
    assert profile(dims={"N": 4}).shapes["x"] == ((4, 5, 3), (4, 5, 3), (4, 7, 3))


def test_a_missing_typical_shape_is_the_greatest():
    assert profile(({"x": (1, 1, 3)}, None, {"x": (4, 9, 3)})).shapes["x"] == ((1, 1, 3), (4, 9, 3), (4, 9, 3))


def test_the_shape_of_a_shape_tensor_gives_its_elements():
    assert profile(({"size": (1, 1)}, {"size": (2, 3)}, {"size": (8, 8)})).values["size"] == ((1, 1), (2, 3), (8, 8))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"dims": {"N": (8, 4, 16)}}, "min ≤ opt ≤ max"),
        ({"dims": {"N": (1, 2)}}, "MIN:OPT:MAX"),
        ({"dims": {"N": (1, 2, 1 << 40)}}, "sizes up to"),
        ({"dims": {"M": 1}}, "no dynamic dimension named 'M'"),
        ({"shapes": ({"x": (1, 1, 4)}, None, None)}, "does not fit"),
        ({"shapes": ({"size": (1,)}, None, None)}, "holds 2 sizes, not 1"),
    ],
)
def test_bad_ranges(arguments, message):
    with pytest.raises(InputError, match=message):
        profile(**arguments)
