"""Ifs whose results differ in length, as a merged decoder's caches do."""

import pytest

import onnxopt
from tests.support import check, feeds, ops, parse, session
from tests.tensorrt_support import blockers, needs_rtx

SIZES = [(3, 5, 2), (1, 1, 1), (0, 2, 3), (2, 0, 0), (2, 0, 3), (0, 0, 0)]


def merged(cached="Concat<axis=1>(past, x)", inputs="float[B,S,4] x, float[B,P,4] past"):
    return f"""g ({inputs}, bool[1] c) => (float[?,?,?] k, float[?,?,?] v) {{
        k, v = If(c) <then_branch = cached () => (float[?,?,?] a, float[?,?,?] b) {{ a = {cached} b = Neg(a) }},
                      else_branch = first () => (float[?,?,?] p, float[?,?,?] q) {{ p = Relu(x) q = Neg(p) }}>
    }}"""


@pytest.mark.parametrize("opset", [11, 14, 18])
@pytest.mark.parametrize(
    ("text", "rulers"),
    [
        (merged(), 1),
        (merged("Concat<axis=0>(past, x)", "float[S,B,4] x, float[P,B,4] past"), 1),
        (merged("Abs(past)", "float[B,S,4] x, float[B,P,5] past"), 3),
        (merged(inputs="float[B,2,4] x, float[B,3,4] past"), 1),
    ],
    ids=["middle", "first", "two axes", "fixed lengths"],
)
def test_they_leave_the_if_flat(builder, text, rulers, opset):
    model = parse(text, opset)
    assert blockers(model)
    assert builder.refusal(model)
    result = check(model, target="tensorrt", at=[])
    before, after = session(model), session(result, fused=True)
    for feed in feeds(model, SIZES):
        for choice in (feed["c"], ~feed["c"]):
            expected, actual = (each.run(None, feed | {"c": choice}) for each in (before, after))
            assert [(y.shape, y.tolist()) for y in actual] == [(y.shape, y.tolist()) for y in expected]
    (branch,) = (node for node in result.graph.node if node.op_type == "If")
    assert len(branch.output) == 2 + rulers
    assert not blockers(result)
    assert builder.refusal(result) is None


@pytest.mark.parametrize(
    "text",
    [merged(inputs="float[2,S,4] x, float[2,P,4] past"), merged("Abs(past)", "float[A,S,4] x, float[B,P,4] past")],
    ids=["fixed batch", "nothing shared"],
)
def test_results_that_share_no_dynamic_size_stay(builder, text):
    model = parse(text)
    assert not blockers(model)
    assert builder.refusal(model) is None
    assert "Reshape" not in ops(check(model, target="tensorrt"))


@needs_rtx
def test_an_empty_past_does_not_spoil_the_shapes_that_tensorrt_finds_for_later_feeds():
    model = parse(merged())
    examples = list(feeds(model, [(1, 1, 3), (1, 1, 0), (2, 1, 5)]))
    verification = onnxopt.optimize(model, target="tensorrt", inputs=examples).verification
    assert (verification.tensorrt.built, verification.tensorrt.wrong) == (True, ())
