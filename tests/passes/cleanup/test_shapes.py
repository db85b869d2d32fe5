from onnx import numpy_helper

from tests.passes.cleanup.support import cleaned

EMPTY_TOO = [(3, 5), (1, 1), (0, 2), (2, 0)]
INDICES = "int64 i0 = {0}, int64 i1 = {1}, int64[1] z = {0}, int64[1] two = {2}, int64[1] any = {-1}"
SIZES_OF_T = (
    """t = Relu(x) s = Shape(t) n = Gather(s, i0) m = Gather(s, i1) un = Unsqueeze(n, z) um = Unsqueeze(m, z) """
)


def test_static_arithmetic_folds():
    result = cleaned(SIZES_OF_T + "y = Mul(um, two)", "", INDICES, outputs="int64[1] y")
    assert [numpy_helper.to_array(tensor).tolist() for tensor in result.graph.initializer] == [[8]]


def test_dynamic_arithmetic_does_not():
    cleaned("n = Shape<end=1>(x) y = Equal(n, two)", "Shape Equal", INDICES, outputs="bool[1] y")


def test_reshape_target_becomes_constant():
    body = SIZES_OF_T + "k = Concat<axis=0>(un, um, two, two) y = Reshape(t, k)"
    cleaned(body, "Relu Reshape", INDICES, "float[N,M,4] x", "float[?,?,?,?] y", at=EMPTY_TOO)


def test_minus_one_is_not_put_beside_a_size_that_may_be_zero():
    body = SIZES_OF_T + "d = Mul(um, two) k = Concat<axis=0>(un, {}, two) y = Reshape(t, k)"
    shapes = "float[N,M,4] x", "float[?,?,?] y"
    cleaned(body.format("d"), "Relu Shape Shape Mul Concat Reshape", INDICES, *shapes, at=EMPTY_TOO)
    cleaned(body.format("any"), "Relu Reshape", INDICES, *shapes)


def test_least_form_reads_the_input():
    body = SIZES_OF_T + "k = Concat<axis=0>(um, un) y = ConstantOfShape(k)"
    cleaned(body, "Shape Gather ConstantOfShape", INDICES, "float[N,M] x", at=EMPTY_TOO)


def test_least_form_of_a_scalar():
    body = SIZES_OF_T + "a = Add(n, m) b = Sub(a, n) y = Range(i0, b, i1)"
    cleaned(body, "Shape Gather Range", INDICES, "float[N,M] x", "int64[?] y", at=EMPTY_TOO)


def test_size_that_depends_on_data_is_read_where_it_arises():
    body = "f = NonZero(x) s = Shape(f) y = ConstantOfShape(s)"
    cleaned(body, "NonZero Shape ConstantOfShape")


def test_expand():
    cleaned("s = Shape(x) t = Expand(x, s) y = Neg(t)", "Neg")
    cleaned("s = Shape(x) k = Concat<axis=0>(two, s) y = Expand(x, k)", "Expand", INDICES, outputs="float[2,N,4] y")
    cleaned("s = Shape(x) y = Expand(r, s)", "Shape Expand", inputs="float[N,4] x, float[1,4] r")


def test_slice_to_the_computed_end():
    cleaned("n = Shape<end=1>(x) y = Slice(x, two, n)", "Slice", INDICES)
    cleaned("n = Shape<end=1>(x) y = Slice(x, z, n, any)", "Shape Slice", INDICES)
