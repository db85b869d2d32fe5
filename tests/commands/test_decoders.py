"""Every command takes a decoder with a cache, with few flags or none."""

import json

import numpy as np
import pytest

import onnxopt
from onnxopt.arguments import by_pattern
from onnxopt.errors import InputError
from onnxopt.report.text import grouped
from tests.examples import MODELS, cli, normal, reference_of, write
from tests.tensorrt_support import needs_rtx

DECODER = MODELS / "deployed" / "decoder.onnx"
RANGES = ("--dim", "batch=1", "--dim", "past=1:7:64", "--dim", "new=1:3:8")
MERGED = """g (float[n, s, 4] x, float[n, p, 4] past, bool[1] use_cache_branch)
    => (float[n, t, 4] present, float[a, b, c] kept) {
    present, kept = If (use_cache_branch) <
        then_branch = cached () => (longer, nothing) <int64[3] none = {0, 1, 4}> {
            step = Relu (x)  longer = Concat <axis = 1> (past, step)  nothing = ConstantOfShape (none)
        },
        else_branch = first () => (fresh, encoded) { fresh = Relu (x)  encoded = Exp (x) }>
}"""


def feeds_of(path):
    return [case.feed for case in reference_of(path).cases]


def test_it_verifies_a_step_a_batch_and_a_first_step():
    result = onnxopt.optimize(DECODER)
    step, batch, first, *untied = result.verification.sizes
    assert 0 < len(untied) <= 6
    assert result.verified
    assert (step["new"], batch["batch"], first["past"]) == (1, 2, 0)
    assert all(sizes["total"] == sizes["past"] + sizes["new"] for sizes in (step, batch, first))


def test_positions_follow_the_cache_and_the_mask_keeps_the_new_tokens():
    for feed in feeds_of(DECODER):
        past, new = feed["past.0.key"].shape[2], feed["input_ids"].shape[1]
        assert (feed["position_ids"] == np.arange(past, past + new)).all()
        assert feed["attention_mask"][:, past:].all()
        assert feed["attention_mask"].all() == (past == 0)


def test_each_branch_of_a_merged_decoder_gets_the_cache_that_it_needs(tmp_path):
    feeds = feeds_of(write(tmp_path / "m.onnx", MERGED))
    settings = {(bool(feed["use_cache_branch"][0]), feed["past"].size > 0) for feed in feeds}
    assert settings >= {(True, True), (False, False)}
    assert (False, True) not in settings


def test_an_empty_placeholder_leaves_the_model_verified(tmp_path):
    text = """g (float[n] x) => (float[n] y, float[0, 4] kept) <int64[2] none = {0, 4}>
    { y = Exp (x)  kept = ConstantOfShape (none) }"""
    result = onnxopt.optimize(write(tmp_path / "m.onnx", text))
    assert result.verified
    assert result.verification.left_out == {"kept": "it is an empty placeholder"}


def test_symbolic_channels_verify_with_no_flags(tmp_path):
    text = "g (float[n, c, h, w] x) => (float[n, 4, a, b] y) { t = Conv (x, k)  y = Add (t, t) }"
    result = onnxopt.optimize(write(tmp_path / "m.onnx", text, k=normal(4, 11, 3, 3)))
    assert result.verified
    assert [sizes["c"] for sizes in result.verification.sizes] == [11, 11]


def test_a_run_at_sizes_of_our_choosing_has_a_cap_on_memory(tmp_path):
    text = """g (float[n] x) => (float y) <float[1] huge = {4e9}> {
        m = ReduceMax (x)  k = Max (m, huge)  s = Cast <to = 7> (k)
        e = ConstantOfShape (s)  y = ReduceSum <keepdims = 0> (e)
    }"""
    result = onnxopt.optimize(write(tmp_path / "m.onnx", text))
    assert "the original cannot be run" in result.verification.reason
    assert "memory" in result.verification.reason


@pytest.mark.parametrize("pattern", ["past.*", "past*", "past.*.*"])
def test_a_wildcard_gives_all_of_the_cache_its_shape(pattern):
    result = onnxopt.optimize(DECODER, shapes={pattern: (1, 2, 40, 16)})
    assert result.verification.sizes[0] == {"batch": 1, "new": 1, "total": 41, "past": 40}


def test_a_name_wins_over_a_wildcard_and_only_a_star_is_one():
    assert by_pattern({"a1": 1, "a*": 2}, ["a1", "a2", "b"]) == {"a1": 1, "a2": 2}
    assert by_pattern({"x[0]*": 1, "a*": 2}, ["x0", "x[0]y", "a*", "ab"]) == {"x[0]y": 1, "a*": 2}
    with pytest.raises(InputError, match=r"no input named 'cache\*'"):
        onnxopt.optimize(DECODER, shapes={"cache*": (1, 2, 40, 16)})


def test_tables_group_like_names_of_which_the_same_is_said():
    rows = [(f"past.{layer}.{kind}", kind) for layer in range(4) for kind in ("key", "value")]
    assert grouped([("ids", "key"), *rows]) == [
        ("ids", "key"),
        ("past.*.key (4)", "key"),
        ("past.*.value (4)", "value"),
    ]
    assert grouped(rows[:6]) == rows[:6]
    listing = cli("inspect", DECODER).stdout
    assert "past.* (4)" in listing
    assert "past.0.key" not in listing


def test_a_conflict_names_the_inputs_and_the_node():
    result = cli("bench", DECODER, "--backend", "ort-cpu", "--dim", "past=20", "--dim", "new=2", "--dim", "total=9")
    assert result.exit_code == 2
    assert "'input_ids', 'past.0.key' and 'attention_mask' conflict at the" in result.stderr
    assert "new + past = 22" in result.stderr


def test_two_sizes_for_one_dimension_name_the_node_where_the_inputs_meet():
    with pytest.raises(InputError, match=r"'input_ids' and 'position_ids' share .* They meet at the Add 'x0'"):
        onnxopt.optimize(DECODER, shapes={"input_ids": (1, 4), "position_ids": (1, 5)})


def test_inspect_says_what_follows_from_what():
    accepted = json.loads(cli("inspect", DECODER, "--json").stdout)["accepted_sizes"]
    assert accepted["total"]["equals"] == "new + past"
    assert accepted["past"]["least"] == 0


@needs_rtx
def test_the_mask_gets_its_range_by_itself_in_build(tmp_path):
    built = json.loads(cli("build", DECODER, "-o", tmp_path / "engine", *RANGES, "--json").stdout)
    assert built["shapes"]["attention_mask"] == [[1, 2], [1, 10], [1, 72]]


@needs_rtx
def test_and_in_bench():
    timed = json.loads(cli("bench", DECODER, DECODER, *RANGES, "--seconds", "0.01", "--json").stdout)
    assert {row["sizes"]["total"] for row in timed["rows"]} == {10}
    assert all(row["kernels"] for row in timed["rows"] if row["backend"] == "tensorrt")


@needs_rtx
def test_and_in_partition(tmp_path):
    assert cli("partition", DECODER, "-o", tmp_path / "pieces", *RANGES).exit_code == 0
    manifest = json.loads((tmp_path / "pieces" / "partition.json").read_text())
    assert manifest["sizes"]["total"] == 10
    assert [bool(piece["engine"]) for piece in manifest["pieces"]] == [True]
