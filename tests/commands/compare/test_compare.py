import json

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from onnx import numpy_helper

from onnxopt.cli import main
from onnxopt.commands.compare.run import compare
from onnxopt.errors import InputError
from tests.support import parse

DEPTH = 40


def deep(prefix="", transposed=False):
    """Residual layers. The transposed spelling has other names, another layout and Gemm for MatMul and Add."""
    weights = [f"float[16,16] w{i} = ?, float[16] b{i} = ?" for i in range(DEPTH)]
    lines = [f"{prefix}h0 = {'Transpose' if transposed else 'Identity'}(x)"]
    for i in range(DEPTH):
        h, s = f"{prefix}h{i}", f"{prefix}s{i}"
        if transposed:
            lines += [f"c{i} = Unsqueeze(b{i}, one)", f"[gemm{i}] {s} = Gemm<transA=1>(w{i}, {h}, c{i})"]
        else:
            lines += [f"m{i} = MatMul({h}, w{i})", f"[bias{i}] {s} = Add(m{i}, b{i})"]
        lines += [f"{prefix}t{i} = Tanh({s})", f"{prefix}h{i + 1} = Add({h}, {prefix}t{i})"]
    lines.append(f"y = {'Transpose' if transposed else 'Identity'}({prefix}h{DEPTH})")
    body = "\n".join(lines)
    return parse(f"g (float[24,16] x) => (float[24,16] y) <{', '.join(weights)}, int64[1] one = {{1}}> {{ {body} }}")


def nudged(model, name, by=0.05):
    tensor = next(t for t in model.graph.initializer if t.name == name)
    array = numpy_helper.to_array(tensor).copy()
    array.flat[3] += by
    tensor.CopyFrom(numpy_helper.from_array(array, name))
    return model


@pytest.fixture
def files(tmp_path):
    def save(*models):
        paths = [tmp_path / f"{index}.onnx" for index in range(len(models))]
        for model, path in zip(models, paths, strict=True):
            onnx.save(parse(model) if isinstance(model, str) else model, path)
        return paths

    return save


def test_two_spellings_agree():
    result = compare(deep(), deep("other_", transposed=True))
    assert result.agrees and result.parting is None and not result.warnings


@pytest.mark.parametrize("layer", [0, 23, DEPTH - 1])
def test_one_altered_bias_in_a_deep_model_is_named(files, layer):
    parting = compare(*files(deep(), nudged(deep(), f"b{layer}"))).parting
    assert (parting.first.node, parting.second.node, parting.first.value) == (
        f"bias{layer}",
        f"bias{layer}",
        f"s{layer}",
    )


def test_it_is_named_through_other_names_layouts_and_fusions_and_cut_out(files, tmp_path):
    other = nudged(deep("other_", transposed=True), "b17")
    parting = compare(*files(deep(), other), save=tmp_path / "cut").parting
    assert (parting.first.node, parting.second.node) == ("bias17", "gemm17")
    again = compare(tmp_path / "cut/first.onnx", tmp_path / "cut/second.onnx", inputs=tmp_path / "cut/inputs.npz")
    assert again.outputs[0].max_abs == pytest.approx(0.05, rel=1e-3)
    kept = [
        [node.op_type for node in onnx.load(tmp_path / f"cut/{side}.onnx").graph.node] for side in ("first", "second")
    ]
    assert kept[0] == ["MatMul", "Add"] and sorted(kept[1]) == ["Gemm", "Transpose", "Transpose", "Unsqueeze"]


def test_the_excerpt_is_the_one_node_at_fault(files, tmp_path):
    cut = tmp_path / "cut"
    excerpt = compare(*files(deep(), nudged(deep("other_"), "b30")), save=cut).parting.excerpt
    assert (excerpt.first_nodes, excerpt.second_nodes) == (1, 1)
    assert excerpt.difference.max_abs == pytest.approx(0.05, rel=1e-3)
    second = onnx.load(cut / "second.onnx")
    onnx.checker.check_model(second, full_check=True)
    assert [t.name for t in second.graph.initializer] == ["b30"] and list(np.load(cut / "inputs.npz")) == ["m30"]


def test_the_earlier_of_two_faults_is_named(files):
    assert compare(*files(deep(), nudged(nudged(deep(), "b5"), "b20", 5))).parting.first.node == "bias5"


def test_a_wrong_permutation_is_blamed_and_not_the_product_after_it(files):
    text = """g (float[4,4,4] x) => (float[4,4,4] y) <float[4,4] w = ?>
        {{ a = Tanh(x) t = Transpose<perm={}>(a) r = Relu(t) y = MatMul(r, w) }}"""
    assert compare(*files(text.format([0, 2, 1]), text.format([2, 1, 0]))).parting.second.value == "t"


def test_parts_that_a_fault_misses_do_not_clear_it(files):
    text = """g (float[9,8] x) => (float[9,4] y) <float[8] b = ?, int64[1] i0 = {0}, int64[1] i1 = {1},
        int64[1] i4 = {4}, int64[1] i8 = {8}> { s = Add(x, b) nan = IsNaN(s) z = Where(nan, x, s)
        l = Slice(z, i0, i4, i1) r = Slice(z, i4, i8, i1) y = Mul(l, r) }"""
    assert compare(*files(text, nudged(parse(text), "b"))).parting.first.value == "s"


@pytest.mark.parametrize(
    ("body", "right", "wrong"),
    [("y = {}(x) z = Relu(x)", "Relu", "Tanh"), ("z = Relu(x) y = {}(z, b)", "Add", "Sub")],
)
def test_a_chance_likeness_to_another_value_does_not_mislead(files, body, right, wrong):
    text = "g (float[3,2] x) => (float[3,2] y, float[3,2] z) <float[2] b = {{5, 6}}> {{ " + body + " }}"
    parting = compare(*files(text.format(right), text.format(wrong))).parting
    assert (parting.first.op, parting.second.op) == (right, wrong)


def test_renamed_and_fixed_interfaces_are_paired(files):
    result = compare(
        *files("g (float[N] x) => (float[N] y) {y = Relu(x)}", "g (float[7] a) => (float[7] b) {b = Relu(a)}")
    )
    assert result.agrees and result.feeds == 1 and len(result.warnings) == 2


def test_a_missing_output_and_a_model_that_fails_are_differences(files):
    a, fewer, failing = files(
        "g (float[N] x) => (float[N] y, float[N] z) {y = Relu(x) z = Neg(x)}",
        "g (float[N] x) => (float[N] y) {y = Relu(x)}",
        "g (float[N] x) => (float[N] y, float[N] z) <float[16] w = ?> {y = Relu(x) z = Add(x, w)}",
    )
    assert [d.problem for d in compare(a, fewer).outputs] == ["", "it is missing"]
    assert not (result := compare(a, failing)).agrees and "does not run" in result.problem


def test_an_input_that_only_the_second_needs_is_an_error(files):
    models = (
        "g (float[2] x) => (float[2] y) {y = Relu(x)}",
        "g (float[2] x, float[2] k) => (float[2] y) {y = Add(x, k)}",
    )
    with pytest.raises(InputError, match="second model has the input 'k'"):
        compare(*files(*models))


def test_the_command_exits_1_on_a_difference_beyond_the_tolerance(files):
    text = "g (float[9,8] x) => (float[9,8] y) <float[8] b = ?> { [add] y = Add(x, b) }"
    paths = list(map(str, files(text, nudged(parse(text), "b"))))
    shown = CliRunner().invoke(main, ["compare", *paths])
    assert shown.exit_code == 1 and "the Add node 'add' that makes 'y'" in shown.stdout
    loose = CliRunner().invoke(main, ["compare", *paths, "--atol", "0.06", "--json"])
    assert loose.exit_code == 0 and json.loads(loose.stdout)["agrees"] is True
