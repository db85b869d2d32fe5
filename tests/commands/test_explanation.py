import json

import onnx
import pytest

import onnxopt
from onnxopt import pipeline
from onnxopt.report import explanation as report
from onnxopt.report import html, optimize
from tests.examples import MODELS, cli, normal, parse, printed

CONV = MODELS / "conv_block.onnx"


def told(explanation):
    return printed(report.parts(explanation, verbose=False))


SCALED = """g (float[64, 8] x) => (float[64, 8] y) <float two = {2}> {
    product = MatMul (x, w)  same = Identity (product)  scaled = Mul (same, two)  y = Tanh (scaled)
}"""


def scaled(*names):
    model = parse(SCALED, w=normal(8, 8))
    for node, name in zip(model.graph.node, names, strict=False):
        node.name = name
    return model


def explain(model, subject=True, **options):
    return onnxopt.optimize(model, explain=subject, verify=False, **options).explanation


def at_nodes(explanation):
    return [(rewrite.pass_name, rewrite.node.label) for rewrite in explanation.rewrites if rewrite.node]


def test_each_rewrite_has_its_rule_nodes_and_cost():
    explanation = explain(scaled("dense", "copy", "double"))
    assert at_nodes(explanation) == [("noop", "copy"), ("affine", "double")] and not explanation.refusals
    _, fold, *_ = explanation.rewrites
    assert {(node.label, node.op) for node in fold.removed} == {("dense", "MatMul"), ("double", "Mul")}
    assert [node.op for node in fold.added] == ["MatMul"] and "->" in fold.summary
    assert fold.cost_after.cpu_ms < fold.cost_before.cpu_ms
    assert (fold.cost_before.nodes, fold.cost_after.nodes) == (3, 2)


def test_explaining_changes_nothing_and_is_not_paid_for_unasked(monkeypatch):
    traced, run = [], pipeline.run
    monkeypatch.setattr(
        pipeline, "run", lambda model, plan, *rest: traced.append(plan.trace) or run(model, plan, *rest)
    )
    plain, explained = (onnxopt.optimize(CONV, verify=False, explain=flag) for flag in (False, True))
    assert plain.explanation is None and plain.model == explained.model and traced == [False, True]


@pytest.mark.parametrize(("names", "subject"), [((), "product"), (("a", "b", "c"), "a"), (("a", "b", "c"), "product")])
def test_a_story_follows_the_node_into_its_replacement(names, subject):
    explanation = explain(scaled(*names), subject)
    (fold,) = explanation.rewrites
    original = names[0] if names else "product"
    assert fold.pass_name == "affine" and fold.added[0].label != original
    assert {refusal.node.label for refusal in explanation.refusals} == {original, fold.added[0].label}
    assert all(refusal.reason and refusal.node.op == "MatMul" for refusal in explanation.refusals)


def test_the_story_of_a_pass_has_its_refusals_with_what_they_would_cost():
    explanation = explain(CONV, "shuffles")
    assert explanation.rewrites and {refusal.pass_name for refusal in explanation.refusals} == {"shuffles"}
    assert all("shuffles" in [r.pass_name, *(f.pass_name for f in r.follow_ups)] for r in explanation.rewrites)
    assert any(refusal.cost_after for refusal in explanation.refusals)
    assert "if it were made" in told(explanation)


def test_a_skipped_pass_has_no_story():
    assert "No rule was applied or refused" in told(explain(scaled(), "affine", skip=["affine"]))


def test_an_unknown_name_is_an_error_before_the_work(tmp_path):
    stages = []
    with pytest.raises(onnxopt.InputError, match=r"named 'dens'\. Did you mean 'dense'"):
        onnxopt.optimize(scaled("dense"), tmp_path / "out.onnx", explain="dens", progress=stages.append)
    assert not stages and not list(tmp_path.iterdir())


def test_a_plugin_may_bring_the_name_so_an_unknown_one_is_only_a_warning(tmp_path):
    def christen(graph):
        graph.nodes[2].name = "doubling"

    assert at_nodes(explain(scaled(), "doubling", plugins=[christen])) == [("affine", "doubling")]
    assert explain(scaled(), plugins=[christen]).rewrites[0].pass_name == "plugin:christen"
    result = onnxopt.optimize(scaled(), tmp_path / "out.onnx", explain="dubling", plugins=[christen], verify=False)
    assert "Did you mean 'doubling'" in result.warnings[0] and (tmp_path / "out.onnx").exists()


@pytest.mark.parametrize(
    ("arguments", "subject"),
    [
        (["--explain", "m.onnx"], None),
        (["m.onnx", "--explain"], None),
        (["--explain", "affine", "m.onnx"], "affine"),
        (["m.onnx", "--explain=scaled"], "scaled"),
    ],
)
def test_the_flag_before_or_after_the_model(tmp_path, monkeypatch, arguments, subject):
    monkeypatch.chdir(tmp_path)
    onnx.save(scaled(), "m.onnx")
    explanation = json.loads(cli("optimize", *arguments, "--no-verify", "--json").stdout)["explanation"]
    (fold,) = [rewrite for rewrite in explanation["rewrites"] if rewrite["pass_name"] == "affine"]
    assert explanation["subject"] == subject and bool(explanation["refusals"]) == bool(subject)
    assert fold["node"] == {"label": "scaled", "op": "Mul"} and fold["cost_after"]["nodes"] == 2


@pytest.mark.parametrize("arguments", [[], ["--explain"], ["--explain", "affine"]])
def test_the_model_is_still_required(arguments):
    result = cli("optimize", *arguments)
    assert result.exit_code == 2 and "Missing argument 'MODEL'" in result.stderr


def test_names_are_only_text():
    name = "<script>[bold]\x1b[2J"
    result = onnxopt.optimize(scaled(name), explain=name, verify=False)
    text, page = told(result.explanation), html.write(optimize.report(result, verbose=True))
    assert "<script>[bold]\\x1b[2J (MatMul)" in text and "\x1b" not in text
    assert "&lt;script&gt;[bold]\\x1b[2J (MatMul)" in page and "<script" not in page
    assert "Costs are estimates" in text and "Costs are estimates" in page


def test_a_deep_model_does_not_flood_the_terminal():
    body = " ".join(f"b{i} = Identity (a{i}) a{i + 1} = Sin (b{i})" for i in range(200))
    explanation = explain(parse(f"g (float[4] a0) => (float[4] a200) {{ {body} }}"))
    text = told(explanation)
    assert len(at_nodes(explanation)) == 200 and len(text.splitlines()) < 20 and "197 more of noop/" in text
