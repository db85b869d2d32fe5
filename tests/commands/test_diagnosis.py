"""What `build` and `inspect` say of a model that TensorRT refuses."""

import json
import shlex

import pytest
from click.testing import CliRunner

import onnxopt
from onnxopt.cli import main
from onnxopt.commands.diagnosis import OPTIMIZE
from onnxopt.targets.tensorrt import bisection
from onnxopt.targets.tensorrt.limits import PARTITION
from tests.support import parse
from tests.tensorrt_support import needs_rtx, saved

OBSCURE = """g (float[N,4] x) => (float[N,4] y) <float[4,4] w = ?> {
    m = MatMul(x, w) a = Tanh(m) h = Cast<to=10>(a) [culprit] c = Celu(h) f = Cast<to=1>(c) e = Exp(f) y = Add(e, m)
}"""
"""The parser fails on a Celu in fp16, which no blocker describes."""


def run(*words):
    return CliRunner().invoke(main, list(map(str, words)))


def remedies(text):
    return {blocker.node: blocker.remedy for blocker in onnxopt.inspect(parse(text)).blockers}


def test_optimizing_is_the_remedy_only_for_the_nodes_that_it_rewrites():
    text = """g (float[N] x, float[5,5] m, bool c) => (int64[1,K] here, int64 there, float d) {
        here = NonZero(x) d = Det(m)
        there = If(c) <then_branch = a () => (int64 p) { e = Exp(x) inside = NonZero(e) p = Size(inside) },
                       else_branch = b () => (int64 q) { q = Size(x) }>
    }"""
    assert remedies(text) == {"here": OPTIMIZE, "d": PARTITION, "inside": PARTITION}


@pytest.mark.parametrize(
    ("condition", "flags"),
    [
        ("c = Not(flag)", "'onnxopt optimize --set-input flag=VALUE'"),
        ("n = Size(x) c = Greater(n, one)", "'onnxopt optimize --fix-shapes'"),
        ("top = ReduceMax<keepdims=0>(x) c = IsNaN(top)", "'onnxopt partition'"),
    ],
)
def test_an_if_is_to_be_decided_only_by_the_flag_that_can(condition, flags):
    text = f"""g (float[N,2] x, bool flag) => (float[] y) <int64 one = {{1}}> {{ {condition}
        y = If(c) <then_branch = a () => (float[] p) {{ p = ReduceSum<keepdims=0>(x) }},
                   else_branch = b () => (float[] q) {{ q = Neg(x) }}>
    }}"""
    (remedy,) = remedies(text).values()
    assert flags in remedy
    assert ("Decide" in remedy) == ("optimize" in flags)


def test_a_blocker_in_a_local_function_is_the_calls():
    text = """<ir_version: 10, opset_import: ["" : 18, "local" : 1]>
    g (float[5,5] x) => (float y) { y = local.Volume(x) }
    <domain: "local", opset_import: ["" : 18]> Volume (m) => (v) { d = Det(m) v = Abs(d) }"""
    assert remedies(text) == {"y": PARTITION}


@needs_rtx
@pytest.mark.parametrize(("node", "repairable"), [("Softmax(v)", True), ("Det(m)", False)])
def test_build_says_whether_optimizing_repairs_the_model(tmp_path, node, repairable):
    result = run("build", saved(tmp_path, f"g (float[4] v, float[4,5,5] m) => (float[4] y) {{ y = {node} }}"))
    assert result.exit_code == 1
    assert ("It builds after 'onnxopt optimize --target tensorrt'" in result.stdout) == repairable
    assert "smallest subgraph" not in result.stdout


@needs_rtx
def test_an_unexplained_failure_is_narrowed_down_and_saved(tmp_path):
    path, folder = saved(tmp_path, OBSCURE, opset=28), tmp_path / "failure"
    result = run("build", path, "--dim", "N=1:2:5", "--save", folder)
    assert result.exit_code == 1
    assert "has 1 node:\n    culprit (Celu)" in result.stdout
    command = shlex.split(result.stdout.splitlines()[-1])
    assert command[-2:] == ["--max-shape", "h:5x4"]
    again = json.loads(run(*command[1:], "--json").stdout)
    assert (again["built"], again["failing"]["nodes"], again["failing"]["saved"]) == (False, ["culprit"], None)


@pytest.mark.parametrize("culprits", [{0}, {999}, {17, 18}, {3, 500, 998}])
def test_the_search_finds_all_that_a_failure_needs_in_few_trials(culprits):
    trials = []

    def fails(items):
        trials.append(items)
        return culprits <= set(items)

    assert set(bisection.reduce(range(1000), fails, lambda: True)) == culprits
    assert len(trials) <= 25 * len(culprits)


def test_the_search_stops_when_its_time_is_up():
    time_left = iter([True, False])
    assert bisection.reduce(range(8), lambda items: 0 in items, lambda: next(time_left)) == [0, 1, 2, 3]
