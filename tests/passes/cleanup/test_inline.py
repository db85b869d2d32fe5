from tests.passes.cleanup.support import CLEANUP
from tests.support import check, ops, optimized, parse

HEADER = '<ir_version: 10, opset_import: ["" : 18, "local" : 1]>\ng (float[N,3] x) => (float[N,3] y) '


def function(text, opset=18):
    return f'\n<domain: "local", opset_import: ["" : {opset}, "local" : 1]>\n{text}'


def test_nested_calls_defaults_and_missing_inputs():
    text = HEADER + "{ t = local.Outer<slope=0.5>(x) y = local.Outer(t) }"
    text += function("Outer <slope: float = 3.0> (v) => (w) { t = local.Inner<a: float = @slope>(v) w = Neg(t) }")
    text += function("Inner <a> (v, low) => (w) { t = LeakyRelu<alpha: float = @a>(v) w = Clip(t, low) }")
    assert not check(text, "LeakyRelu Clip Neg " * 2, passes=CLEANUP).functions


def test_body_with_a_subgraph():
    branch = "h () => (float[N,3] r) { r = Elu<alpha: float = @a>(v) }"
    body = f"m = ReduceMax(v) c = Cast<to=9>(m) w = If(c) <then_branch = {branch}, else_branch = {branch}>"
    text = HEADER + "{ y = local.F<a=2.0>(x) }" + function(f"F <a> (v) => (w) {{ {body} }}")
    check(text, "ReduceMax Cast If Elu Elu", passes=CLEANUP)


def test_function_stays_where_its_opset_means_something_else():
    text = HEADER + "{ t = local.Same(x) y = local.Old(t) }" + function("Same (v) => (w) { w = Tanh(v) }", 14)
    result = optimized(parse(text + function("Old (v) => (w) { w = Softmax(v) }", 11)), passes=CLEANUP)
    assert ops(result) == {"Tanh": 1, "Old": 1}
    assert [f.name for f in result.functions] == ["Old"]


def test_overloads():
    model = parse(
        HEADER
        + "{ t = local.F(x) y = local.F(t) }"
        + function("F (v) => (w) { w = Tanh(v) }")
        + function("F (v) => (w) { w = Exp(v) }")
    )
    model.functions[1].overload = model.graph.node[1].overload = "second"
    check(model, "Tanh Exp", passes=CLEANUP)
