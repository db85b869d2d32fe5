import pytest

from onnxopt.graph import NotConstant
from onnxopt.ops import Family, conv_geometry, einsum_equation, is_pure, operator, reduced_axes, slice_ranges
from onnxopt.symbolic import minimum, symbol
from tests.support import parse
from tests.typing_oracle import typed


def node(body, constants="", opset=18):
    text = f"g (float[N,2,7] x, int64[1] k, bool b) => (float[] y) <{constants}> {{ {body} }}"
    return typed(parse(text, opset))[1]["y"].producer


def test_reduced_axes_in_every_form():
    assert reduced_axes(node("y = ReduceMax<axes=[-1,0]>(x)", opset=13)) == (0, 2)
    assert reduced_axes(node("y = ReduceMax(x, a)", "int64[1] a = {-2}")) == (1,)
    assert reduced_axes(node("y = ReduceMax(x)")) == (0, 1, 2)
    assert reduced_axes(node("y = ReduceMax<noop_with_empty_axes=1>(x)")) == ()
    with pytest.raises(NotConstant):
        reduced_axes(node("y = ReduceMax(x, k)"))


def test_slice_ranges_are_clamped_and_leave_out_whole_axes():
    ranges = slice_ranges(node("y = Slice(x, s, e)", "int64[3] s = {0,0,-3}, int64[3] e = {4,99,99}"))
    assert ranges == {0: (0, minimum(symbol("N"), 4), 1), 2: (4, 3, 1)}


def test_auto_pad_is_resolved_where_the_size_allows():
    conv = node('y = Conv<auto_pad="SAME_LOWER", strides=[2]>(x, w)', "float[1,2,4] w = ?")
    assert conv_geometry(conv) == ((4,), (2,), (1,), (2, 1), 1)
    dynamic = node('t = Transpose(x) y = MaxPool<auto_pad="SAME_UPPER", kernel_shape=[3], strides=[2]>(t)')
    assert conv_geometry(dynamic).pads is None


def test_einsum_has_a_label_for_every_axis():
    equation = einsum_equation(node('y = Einsum<equation="...ji, ...i">(x, w)', "float[7] w = ?"))
    batch = equation.inputs[0][0]
    assert equation == ((f"{batch}ji", "i"), f"{batch}j")


def test_purity():
    assert is_pure(node("y = Dropout(x)")) and is_pure(node("y = Dropout(x, , t)", "bool t = {0}"))
    assert not any(is_pure(node(f"y = {call}")) for call in ("Dropout(x, , b)", "RandomNormalLike(x)", "Plugin(x)"))
    branch = "h () => (float[] r) { r = RandomUniformLike(x) }"
    assert not is_pure(node(f"y = If(b) <then_branch = {branch}, else_branch = {branch}>"))


def test_only_the_default_domain_has_families():
    assert (operator("Relu").family, operator("acme::Relu").family) == (Family.UNARY, Family.OTHER)
    assert operator("Relu").pure and not operator("acme::Relu").pure
