"""The forms of convolution that the CPU's kernels like."""

import pytest
from onnx import helper

from tests.passes.programs import leaves
from tests.support import ops


def has_windowed_conv(model):
    kernels = {node.input[1] for node in model.graph.node if node.op_type == "Conv"}
    return any(max(tensor.dims[2:]) > 1 for tensor in model.graph.initializer if tensor.name in kernels)


def kernel_ranks(model):
    ranks = {weight.name: len(weight.dims) for weight in model.graph.initializer}
    return [ranks.get(node.input[1]) for node in model.graph.node if node.op_type == "Conv"]


def test_one_dimensional_convolutions_become_two_dimensional_with_reshapes_only_at_the_ends():
    text = "x[1,32,L]: Conv<pads=[2,1], dilations=[2]>(Relu(Conv<pads=[3,3]>(x, V[32,32,7], B[32])), W[32,32,3])"
    result = leaves(text, target="ort-cpu", at=[(3,), (40,)])
    assert kernel_ranks(result) == [4, 4]
    assert sum(ops(result).values()) == 5


@pytest.mark.parametrize(("batch", "filters", "rank"), [(1, 64, 3), (2, 64, 4), (1, 80, 4)])
def test_a_long_convolution_keeps_the_form_that_threads_can_share(batch, filters, rank):
    result = leaves(f"x[{batch},32,2000]: Conv(x, W[{filters},32,7])", force=("conv-2d",), skip=("winograd",))
    assert kernel_ranks(result) == [rank]


def test_a_convolution_with_fed_weights_keeps_its_rank():
    leaves("x[1,32,64] w[32,32,3]: Conv(x, w)", "Conv", force=("conv-2d",))


@pytest.mark.parametrize(
    ("inputs", "attributes", "kernel", "fires"),
    [
        ("x[N,4,5]", "strides=[4], pads=[2,2]", "8", True),
        ("x[N,4,5,3]", "strides=[2,2]", "2,2", True),
        ("x[N,4,5,3]", "strides=[2,3], pads=[1,0,1,2], output_padding=[1,0]", "3,4", True),
        ("x[N,4,5]", "strides=[2], dilations=[2]", "3", False),
    ],
)
def test_a_transposed_convolution_is_a_convolution_and_a_shuffle(inputs, attributes, kernel, fires):
    result = leaves(
        f"uint8 {inputs}: ConvTranspose<{attributes}>(Cast<to=1>(x), W[4,6,{kernel}], B[6])", force=("conv-2d",)
    )
    assert ("ConvTranspose" not in ops(result)) == fires


@pytest.mark.parametrize(
    ("channels", "target", "fires"), [(32, "ort-cpu", True), (30, "ort-cpu", False), (32, "portable", False)]
)
def test_a_product_as_a_convolution(channels, target, fires):
    text = f"x[N,5,32]: Add(MatMul(x, W[32,{channels}]), B[{channels}])"
    result = leaves(text, target=target, force=("linear-as-conv",), skip=("shuffles",))
    assert ("Conv" in ops(result)) == fires


@pytest.mark.parametrize(
    ("inputs", "attributes", "kernel", "fires"),
    [
        ("x[N,64,61]", "pads=[2,1]", "5", True),
        ("x[N,64,17,10]", "pads=[1,1,1,1]", "3,3", True),
        ("x[N,64,H,W]", "pads=[1,2,1,0]", "3,3", True),
        ("x[N,64,21,19]", "dilations=[2,3]", "3,3", True),
        ("x[N,64,L]", "pads=[6,6], dilations=[2]", "7", True),
        ("x[N,64,L]", "pads=[1,1], strides=[2]", "3", True),
        ("x[N,64,99]", "strides=[2]", "3", True),
        ("x[N,64,160]", "strides=[3]", "10", True),
        ("x[N,64,13,6]", "pads=[1,0,1,0], strides=[1,2]", "3,1", True),
        ("x[N,64,40,40]", "strides=[2,2]", "3,3", False),
        ("x[N,64,200]", "strides=[2]", "2", False),
        ("x[N,64,21]", "pads=[1,1]", "3", False),
    ],
)
def test_winograd(inputs, attributes, kernel, fires):
    text = f"uint8 {inputs}: Conv<{attributes}>(Cast<to=1>(x), W[64,64,{kernel}], B[64])"
    result = leaves(text, target="ort-cpu", force=("winograd",))
    assert ("Gather" in ops(result)) == fires
    assert has_windowed_conv(result) != fires


@pytest.mark.parametrize(
    ("inputs", "filters", "groups"),
    [
        ("x[1,64,16,14]", 80, [36]),
        ("x[3,64,16,14]", 80, [36]),
        ("x[N,64,16,14]", 80, [36]),
        ("x[N,64,H,W]", 80, [36]),
        ("x[1,64,16,14]", 72, []),
        ("x[1,64,32,32]", 80, []),
    ],
)
def test_winograd_multiplies_few_tiles_in_one_grouped_convolution(inputs, filters, groups):
    text = f"uint8 {inputs}: Conv<pads=[1,1,1,1]>(Cast<to=1>(x), W[{filters},64,3,3], B[{filters}])"
    result = leaves(text, target="ort-cpu", force=("winograd",), sizes={"H": 16, "W": 16})
    assert [helper.get_node_attr_value(n, "group") for n in result.graph.node if n.op_type == "Conv"] == groups
