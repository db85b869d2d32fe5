from tests.passes.cleanup.support import CLEANUP
from tests.support import assert_same, check, ops, optimized, parse

CONSTANTS = "int64[1] one = {1}, int64[1] four = {4}, bool yes = {1}, float[1,4,4] w = ?, float[1,4,1] r = ?"


def choice(name, condition, then, otherwise):
    """An If whose branches assign their result to @."""
    a, b = (
        f"h () => (float[] {result}) {{ {body.replace('@', result)} }}"
        for result, body in ((f"{name}_then", then), (f"{name}_else", otherwise))
    )
    return f"{name} = If({condition}) <then_branch = {a}, else_branch = {b}> "


def left(body, inputs="float[N,4] x", at=((3,), (1,), (4,))):
    model = parse(f"g ({inputs}) => (float[] y) <{CONSTANTS}> {{ {body} }}")
    result = optimized(model, passes=CLEANUP)
    assert_same(model, result, at)
    return ops(result)


def test_condition_on_a_fixed_size_is_decided():
    rest = "c = Equal(n, four) " + choice("y", "c", "@ = Tanh(x)", "@ = Exp(x)")
    assert left("n = Shape<start=1>(x) " + rest) == {"Tanh": 1}
    assert left("n = Shape<end=1>(x) " + rest)["If"] == 1


def test_subgraphs_within_the_branch_move_with_it():
    inner = "t = Neg(x) " + choice("inner", "c", "@ = Tanh(t)", "@ = Add(t, x)") + "@ = Relu(inner)"
    body = choice("y", "yes", inner, "@ = Exp(x)")
    assert left(body, "float[N,4] x, bool c") == {"Neg": 1, "If": 1, "Tanh": 1, "Add": 1, "Relu": 1}


def test_branch_that_folds_to_a_constant_gets_a_declared_type():
    branches = "then_branch = a () => (p) { p = Neg(k) }, else_branch = b () => (q) { q = Neg(x) }"
    check(f"g (float x, bool c) => (float y) <float k = {{2}}> {{ y = If(c) <{branches}> }}", "If Neg", passes=CLEANUP)


def test_branch_that_cannot_run_is_dropped():
    body = choice("y", "c", "@ = Tanh(x)", "@ = Squeeze(x, one)")
    model = parse(f"g (float[N,4] x, bool c) => (float[] y) <{CONSTANTS}> {{ {body} }}")
    assert ops(optimized(model, passes=CLEANUP)) == {"Tanh": 1}


SQUEEZE_IF_ONE = "n = Shape<start=1, end=2>(x) c = Equal(n, one) " + choice(
    "s", "c", "@ = Squeeze(x, one)", "@ = Identity(x)"
)


def test_branch_whose_result_fails_later_is_dropped():
    recurrence = choice("y", "yes", "u = Unsqueeze(s, one) @ = LSTM<hidden_size=1>(u, w, r)", "@ = Identity(s)")
    assert left(SQUEEZE_IF_ONE + recurrence, "float[N,M,4] x", [(3, 1), (1, 1)]) == {
        "Squeeze": 1,
        "Unsqueeze": 1,
        "LSTM": 1,
    }


def test_failure_on_a_path_that_may_not_be_taken_decides_nothing():
    recurrence = choice("y", "c", "u = Unsqueeze(s, one) @ = LSTM<hidden_size=1>(u, w, r)", "@ = Identity(s)")
    assert left(SQUEEZE_IF_ONE + recurrence, "float[N,M,4] x", [(3, 1), (2, 5)])["If"] == 2
