import json
import random

import pytest

from onnxopt.targets.tensorrt.runtime.kernels import layer_lines, read_layers


def tensor(name, dims, kind="Half"):
    return f"{{ Name: {name}, Dimensions: [{dims}], Strides: [1], Datatype: {kind}, Format: (Linear) Row major }}"


def layer(name, kind, inputs="", constants="", outputs="", metadata=""):
    tensors = f"Inputs: [ {inputs}], Constants: [ {constants}], Outputs: [ {outputs}]"
    return f"Name: {name}, LayerType: {kind}, {tensors}, TacticName: , StreamId: 0, Metadata: {metadata}"


LINES = [
    layer("__myl_ReshTranMove_myl0_0", "kgen", tensor("a", "2,3"), "", tensor("b", "3,2"), "[ONNX Layer: t[0]]"),
    layer("__mye1_myl0_1", "signal"),
    layer(
        "fc_myl0_2",
        "gemm",
        f"{tensor('b', '3,2')}, {tensor('b', '3,2')}",
        tensor("w", "100,100"),
        tensor("c", "3,5", "Float"),
        "[ONNX Layer: one]\x1f[ONNX Layer: two]\x1e[ONNX Layer: one]__gemm_from_conv1x1",
    ),
    layer("_gemm_mha_v2_myl0_3", "kgen", tensor("c", "-1,5"), "", tensor("d", "", "Int64")),
    layer("__myl_TranAdd_myl0_4", "kgen", "", "", tensor("d", "", "Int64")),
]


def test_reads_kernels_from_a_log():
    listing = read_layers(layer_lines("\n".join(["Layers:", *LINES, "", " Name: x, IOMode: Input"])))
    assert [(k.kind, k.nodes, k.activation_bytes, k.copy, k.attention) for k in listing.kernels] == [
        ("kgen", ("t[0]",), 24, True, False),
        ("gemm", ("one", "two"), 12 + 60, False, False),
        ("kgen", (), None, False, True),
        ("kgen", (), 8, False, False),
    ]
    assert not listing.branches


def test_a_jump_is_no_kernel_but_is_noted():
    listing = read_layers([*LINES, layer("j", "cjmp")])
    assert (len(listing.kernels), listing.branches) == (4, True)


def inspected(name, kind, inputs, outputs, **more):
    return json.dumps({"Name": name, "LayerType": kind, "Inputs": inputs, "Outputs": outputs, **more})


@pytest.mark.parametrize("field", ["Format/Datatype", "Datatype"], ids=["edition 10", "edition 11"])
def test_classic_tensorrts_weights_are_no_activations_and_its_copies_are_seen(field):
    def value(name, kind="Half"):
        return {"Name": name, "Dimensions": [2, 8], field: kind}

    packed = value("b", "Channel major Int8 format where channel % 16 == 0")
    lines = [
        inspected("table", "Constant", [], [value("table")]),
        inspected("r", "Reformat", [value("x", "Row major linear FP32")], [packed]),
        inspected(
            "fc", "gemm", [packed, value("__mye5_dconst"), value("table")], [value("c")], Metadata="[ONNX Layer: m]"
        ),
        inspected("__myl_TraResMov_myl0_2", "kgen", [value("c")], [value("d")]),
        inspected("__myl_ResAdd_myl0_3", "kgen", [value("d")], [value("y", "Int64")]),
        inspected("view", "NoOp", [value("y")], [value("z")]),
    ]
    assert [(k.copy, k.activation_bytes // 16, k.nodes) for k in read_layers(lines, ["x"]).kernels] == [
        (True, 4 + 1, ()), (False, 1 + 2, ("m",)), (True, 2 + 2, ()), (False, 2 + 8, ()),
    ]  # fmt: skip


@pytest.mark.parametrize(
    "lines",
    [
        [],
        [LINES[1]],
        ["Layer(Myelin): a -> b"],
        ['"a name"'],
        ['{"Name": "a"}'],
        [*LINES, "Name: a, LayerType: b; new"],
    ],
)
def test_an_unknown_format_is_never_a_count(lines):
    assert read_layers(lines) is None


def test_damaged_logs_give_kernels_or_none():
    rng, log = random.Random(0), "\n".join(LINES)
    parts = ["[", "]", "{", "}", ",", "-", "\n", "9" * 5000, "Name: ", "Dimensions: [", "\x1f", "٣", "[ONNX Layer: "]
    for _ in range(3000):
        text = log
        for _ in range(rng.randint(1, 6)):
            at = rng.randrange(len(text) + 1)
            text = text[:at] + rng.choice([*parts, ""]) + text[at + rng.choice([0, 1, 30]) :]
        listing = read_layers(layer_lines(text))
        assert listing is None or (listing.kernels and all((k.activation_bytes or 0) >= 0 for k in listing.kernels))
