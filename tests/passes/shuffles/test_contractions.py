"""MatMul, Gemm, Einsum and 1×1 Conv take shuffles into their labelled axes."""

import pytest

from tests.passes.programs import leaves
from tests.support import check, ops


def einsum(equation, *operands):
    return f'Einsum<equation="{equation}">({", ".join(operands)})'


@pytest.mark.parametrize(
    ("text", "left"),
    [
        ("a[4,3] b[4,5]: MatMul(T10(a), b)", "Gemm"),
        ("a[3,4] b[5,4]: MatMul(a, T10(b))", "Gemm"),
        ("a[3,4] b[4,5]: T10(MatMul(a, b))", "Gemm"),
        ("a[3,4] b[4,5] c[5]: T10(Gemm(a, b, c))", "Gemm Reshape"),
        ("a[N,4,3] b[N,5,4]: T021(MatMul(T021(a), T021(b)))", "MatMul"),
        ("x[N,4,3]: T021(MatMul(T021(x), W[4,5]))", "MatMul"),
        ("a[2,3,4,5] b[2,3,5,6]: T1023(MatMul(T1023(a), T1023(b)))", "MatMul"),
        ("x[2,3,4]: T102(MatMul(T102(x), W[4,5]))", "MatMul"),
        ("x[2,3,4] w[4,5]: Reshape(MatMul(Reshape(x, [6,4]), w), [2,3,5])", "MatMul"),
        ("x[6,4] w[4,5]: Reshape(MatMul(Reshape(x, [2,3,4]), w), [6,5])", "MatMul"),
        ("a[2,3,4,5] b[2,3,5,6]: Reshape(MatMul(Reshape(a, [6,4,5]), Reshape(b, [6,5,6])), [2,3,4,6])", "MatMul"),
        ("a[6,4,5] b[6,5,6]: Reshape(MatMul(Reshape(a, [2,3,4,5]), Reshape(b, [2,3,5,6])), [6,4,6])", "MatMul"),
        ("a[3,4] b[4,5]: Squeeze(MatMul(Unsqueeze(a, [0]), Unsqueeze(b, [0])), [0])", "MatMul"),
        ("a[3,4] v[4]: Squeeze(MatMul(a, Unsqueeze(v, [1])), [1])", "MatMul"),
        ("x[N,3,4]: MatMul(Reshape(T021(x), [-1,12]), W[12,5])", "Reshape MatMul"),
        ("x[N,12]: T021(Reshape(MatMul(x, W[12,6]), [-1,2,3]))", "MatMul Reshape"),
        ("a[3] b[4]: MatMul(Unsqueeze(a, [1]), Unsqueeze(b, [0]))", "Unsqueeze Mul"),
    ],
)
def test_products_absorb_shuffles(text, left):
    leaves(text, left)


@pytest.mark.parametrize(
    ("text", "left"),
    [
        (f"a[N,4] b[4,5]: {einsum('ik,kj->ij', 'a', 'b')}", "MatMul"),
        (f"a[N,3,4] b[N,4,5]: {einsum('bik,bkj->bij', 'a', 'b')}", "MatMul"),
        (f"a[N,3,4] b[N,4,5]: {einsum('...ik,...kj', 'a', 'b')}", "MatMul"),
        (f"a[N,4,5] b[N,3,4]: {einsum('bkj,bik->bij', 'a', 'b')}", "MatMul"),
        (f"a[4,3] b[5,4]: {einsum('ki,jk->ij', 'a', 'b')}", "Gemm"),
        (f"a[N,3,4] b[N,4,5]: {einsum('bki,bkj->bij', 'T021(a)', 'b')}", "MatMul"),
        (f"a[N,3,4] b[N,4,5]: T021({einsum('bik,bkj->bji', 'a', 'b')})", "MatMul"),
        (f"x[N,12]: {einsum('bij,kji->bk', 'Reshape(x, [-1,3,4])', 'W[5,4,3]')}", "MatMul"),
        (f"a[3,4] b[3,4]: {einsum('ij,ij->ij', 'a', 'b')}", "Mul"),
        (f"a[3,4]: Relu(T10({einsum('ij->ji', 'a')}))", "Relu"),
    ],
)
def test_an_einsum_becomes_a_plain_product(text, left):
    leaves(text, left)


@pytest.mark.parametrize(
    "text",
    [
        f"a[2,3,4,5] b[2,4,6,5]: {einsum('abcd,abed->aecb', 'T0213(a)', 'b')}",
        f"a[2,3,4,5] b[5,4,6]: T201({einsum('abcd,dce->abe', 'a', 'b')})",
        f"a[2,3] b[3,4] c[4,5]: T10({einsum('ij,jk,kl->il', 'a', 'b', 'c')})",
    ],
)
def test_an_einsum_that_stays_absorbs_its_shuffles(text):
    leaves(text, "Einsum")


def test_a_contracted_axis_that_only_one_operand_knows_to_be_1():
    text = "g (float[4,2,K] a, float[3,1] b) => (float[4,2,3] y) { t = Transpose (b) y = MatMul (a, t) }"
    check(text, "Reshape MatMul", at=[(1,)])


@pytest.mark.parametrize(("rows", "reshapes"), [("4,64", 2), ("1,64", 0)])
def test_rows_are_merged_where_that_lets_tensorrt_fuse_the_activation(rows, reshapes):
    text = f"x[{rows},32]: h = MatMul(x, V[32,64]); MatMul(Mul(h, Sigmoid(h)), W[64,32])"
    assert ops(leaves(text, target="tensorrt"))["Reshape"] == reshapes


def test_a_product_never_becomes_an_einsum():
    result = leaves("a[2,3,4,5] b[2,3,5,6]: T3102(MatMul(T1023(a), T1023(b)))")
    assert ops(result) == {"MatMul": 1, "Transpose": 1}


def test_a_reshape_that_cuts_the_contracted_axis_stays():
    leaves("a[4,6] b[8,5]: Reshape(MatMul(Reshape(a, [3,8]), b), [5,3])", "Reshape MatMul Reshape")


@pytest.mark.parametrize("target", ["tensorrt", "ort-cpu"])
def test_a_channel_product_between_convolutions_is_a_convolution(target):
    text = "x[1,32,28,28]: a = Conv(x, V[32,32,3,3]); Conv(T0312(Relu(MatMul(T0231(Relu(a)), W[32,64]))), U[32,64,3,3])"
    leaves(text, "Conv Relu Conv Relu Conv", target=target)


def test_a_pointwise_convolution_of_channels_last_data_is_a_product():
    leaves("x[N,7,7,8]: T0231(Conv(T0312(x), W[6,8,1,1]))", "MatMul")


@pytest.mark.parametrize("target", ["portable", "tensorrt", "ort-cpu"])
def test_attention_keeps_its_two_products_and_softmax_together(target):
    heads = "T{}(Reshape(MatMul(x, {}[32,32]), [0,0,4,8]))".format
    scores = f"Mul(MatMul({heads('0213', 'Q')}, {heads('0231', 'K')}), 0.3)"
    text = f"x[N,L,32]: Reshape(T0213(MatMul(Softmax({scores}), {heads('0213', 'V')})), [0,0,32])"
    made = {node.output[0]: node for node in leaves(text, target=target).graph.node}
    (softmax,) = (node for node in made.values() if node.op_type == "Softmax")
    assert made[softmax.input[0]].op_type in ("MatMul", "Mul")
    assert [node.op_type for node in made.values() if node.input[0] == softmax.output[0]] == ["MatMul"]
