"""Wrong rules, put among the real ones. test_optimize.py has the faults that are a whole pass's."""

import json

import pytest

import onnxopt
from onnxopt.graph import Tensor
from onnxopt.optimizer.recovery import MOST_BANS
from onnxopt.passes.rules import Pass, Refusal, rule
from onnxopt.pipeline import catalog
from tests.examples import cli, parse, write


def layers(count):
    """Each Abs, which has no name but its output's, has a negative operand."""
    body = " ".join(f"n{i} = Sub (low, a{i}) a{i + 1} = Abs (n{i})" for i in range(count))
    return f"g (float[8] x) => (float[8] a{count}) <float low = {{-2}}> {{ a0 = Sin (x) {body} }}"


def negating(wrong_at):
    @rule("Abs")
    def abs_as_neg(node, rw):
        return rw.op("Relu" if node.output.name in wrong_at else "Neg", node.inputs[0])

    return abs_as_neg


@pytest.fixture
def add_pass(monkeypatch):
    def add(name, *rules, bulk=None):
        added = Pass(name, rules, bulk=bulk)
        monkeypatch.setitem(catalog.PASSES, name, added)
        monkeypatch.setattr(catalog, "_SHARED", (*catalog._SHARED, added))

    return add


def rewrites(result):
    return {report.name: report.rewrites for report in result.passes}


def left_out(result):
    return [(dropped.name, dropped.rule, dropped.node) for dropped in result.dropped]


@pytest.mark.parametrize("wrong_at", [["a1"], ["a5"], ["a2", "a4"]])
def test_only_the_wrong_rewrites_are_left_out(add_pass, wrong_at):
    add_pass("signs", negating(wrong_at))
    result = onnxopt.optimize(parse(layers(5)))
    assert result.verified and left_out(result) == [("signs", "abs_as_neg", node) for node in wrong_at]
    assert [node.output[0] for node in result.model.graph.node if node.op_type == "Abs"] == wrong_at
    assert rewrites(result)["signs"] == 5 - len(wrong_at)


def test_the_command_names_the_pass_the_rule_and_the_node(add_pass, tmp_path):
    add_pass("signs", negating(["a2"]))
    result = cli("optimize", write(tmp_path / "m.onnx", layers(3)), "--strict", "--json")
    (dropped,) = json.loads(result.stdout)["dropped"]
    assert result.exit_code == 1 and "'a3' differs" in dropped.pop("reason")
    assert dropped == {"name": "signs", "rule": "abs_as_neg", "node": "a2"}
    assert "The rule 'abs_as_neg' of the pass 'signs' was left out at the node 'a2', because" in result.stderr


def test_a_pass_that_is_wrong_in_every_layer_is_left_out_whole(add_pass):
    add_pass("signs", negating([f"a{i + 1}" for i in range(12)]))
    stages = []
    result = onnxopt.optimize(parse(layers(12)), progress=stages.append)
    assert result.verified and left_out(result) == [("signs", None, None)]
    assert result.after.operators["Abs"] == 12
    assert 0 < stages.count("Inferring shapes") <= 6 * (MOST_BANS + 1)


def test_sound_rewrites_are_not_lost_to_a_wrong_follow_up(add_pass):
    @rule("Abs", enables=("wrong",))
    def mark(node, rw):
        return rw.op("Neg", node.inputs[0])

    @rule("Neg")
    def spoil(node, rw):
        return rw.op("Relu", node.inputs[0])

    add_pass("sound", mark)
    add_pass("wrong", spoil)
    result = onnxopt.optimize(parse(layers(6)))
    assert result.verified and left_out(result) == [("wrong", None, None)]
    assert rewrites(result)["sound"] == 6


def test_wrong_work_on_the_whole_model_is_left_out_and_the_rules_are_kept(add_pass):
    def lower_the_weights(rw):
        weights = list(rw.model.graph.initializers)
        for weight in weights:
            weight.const = Tensor.of(weight.const.array() - 1)
        return len(weights)

    add_pass("signs", negating([]), bulk=lower_the_weights)
    result = onnxopt.optimize(parse(layers(2)))
    assert result.verified and set(left_out(result)) == {("signs", "lower_the_weights", None)}
    assert rewrites(result)["signs"] == 2


def test_a_rule_that_raises_costs_only_its_own_pass(add_pass):
    @rule("Sin")
    def stumble(node, rw):
        return Refusal(node.attrs["missing"])

    add_pass("clumsy", stumble)
    add_pass("signs", negating([]))
    result = onnxopt.optimize(parse(layers(2)), verify=False)
    assert left_out(result) == [("clumsy", None, None)] and "KeyError" in result.dropped[0].reason
    assert rewrites(result)["signs"] == 2


def test_a_wrong_plugin_beside_a_wrong_rewrite(add_pass):
    def spoil(graph):
        graph.nodes[0].op = "Cos"

    add_pass("signs", negating(["a2"]))
    result = onnxopt.optimize(parse(layers(3)), plugins=[spoil])
    assert result.verified and left_out(result) == [("plugin:spoil", None, None), ("signs", "abs_as_neg", "a2")]


def test_saved_choices_give_the_same_right_model_without_verification(add_pass, tmp_path):
    add_pass("signs", negating(["a2"]))
    model, choices = parse(layers(3)), tmp_path / "choices.json"
    tuned = onnxopt.optimize(model, target="ort-cpu", tune=True, budget=0, choices=choices)
    assert tuned.verified and "Relu" not in tuned.after.operators
    assert onnxopt.optimize(model, choices=choices, verify=False).model == tuned.model


def test_the_explanation_is_of_the_run_that_was_kept(add_pass):
    add_pass("signs", negating(["a2"]))
    explanation = onnxopt.optimize(parse(layers(3)), explain="signs").explanation
    assert [rewrite.node.label for rewrite in explanation.rewrites if rewrite.pass_name == "signs"] == ["a1", "a3"]
    assert [(refusal.node.label, "wrong result" in refusal.reason) for refusal in explanation.refusals] == [
        ("a2", True)
    ]
