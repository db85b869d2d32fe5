"""Neither a name nor a placeholder for an unknown size says that two sizes are equal."""

import pytest

from onnxopt.analysis.shapes import Shapes
from onnxopt.data.interface import input_specs
from onnxopt.data.specs import resolve_sizes
from onnxopt.graph import from_proto
from tests.support import parse


def square(name):
    model = parse("g (float[A,A,batch] x) => (float[?,?,?] y) { y = Neg(x) }")
    for dim in model.graph.input[0].type.tensor_type.shape.dim[:2]:
        dim.dim_param = name
    return from_proto(model)


def symbols(model):
    """As feeds are generated, and as shapes are inferred."""
    Shapes(model)
    return [input_specs(model)[0].shape[:2], tuple(map(str, model.graph.inputs[0].shape[:2]))]


@pytest.mark.parametrize(
    "name", ["", "?", "??", "*", "_", "None", "none", "unk", "<UNK>", "Unknown", "-1", "-2", "dyn"]
)
def test_each_placeholder_is_its_own_symbol(name):
    assert symbols(square(name)) == [("x[0]", "x[1]")] * 2


@pytest.mark.parametrize("name", ["N", "unk__12", "dynamic_axes_1", "s0", "N-1", "长度"])
def test_any_other_name_gives_one_example_size_and_proves_nothing(name):
    assert symbols(square(name)) == [(name, name), (name, "x[1]")]


def test_a_size_for_a_placeholder_is_for_all_of_them():
    assert resolve_sizes(input_specs(square("None")), dims={"x[1]": 5, "None": 4}) == {"x[0]": 4, "x[1]": 5}
