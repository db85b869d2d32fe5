"""No rewrite emits a node that the target's runtimes cannot run."""

import numpy as np
import pytest

from onnxopt.graph import from_proto, to_proto
from onnxopt.passes.engine import Engine
from onnxopt.passes.rules import Pass, Rewriter, rule
from onnxopt.pipeline import Plan
from onnxopt.runtime.ort import evaluate
from tests.passes.programs import leaves, program
from tests.support import check, ops, optimized, parse, session
from tests.tensorrt_support import blockers


@rule("Max")
def maximum_as_where(node, rw):
    return rw.op("Where", rw.op("Greater", *node.inputs), *node.inputs)


@rule("Neg")
def negation_as_bitwise_not(node, rw):
    return rw.op("Add", rw.op("BitwiseNot", node.inputs[0]), rw.scalar(1, node.output.dtype))


@rule("Abs")
def magnitude_by_relu(node, rw):
    return rw.op("Add", rw.op("Relu", *node.inputs), rw.op("Relu", rw.op("Neg", *node.inputs)))


def forced(model, rewrite, target="portable"):
    editable, passes = from_proto(model), [Pass("forced", (rewrite,))]
    Engine(Rewriter(editable, evaluate, Plan(target).destination, {}), passes).run(passes)
    return ops(to_proto(editable))


@pytest.mark.parametrize(("dtype", "fires"), [("int32", True), ("uint32", False)])
def test_any_rule_is_held_to_the_cpu_providers_types(dtype, fires):
    model = program(f"{dtype} x[4] {dtype} y[4]: Max(x, y)")
    assert ("Where" in forced(model, maximum_as_where, "ort-cpu")) == fires


@pytest.mark.parametrize(("opset", "fires"), [(9, True), (8, False)])
def test_any_rule_is_held_to_the_opset(opset, fires):
    assert ("Where" in forced(program("x[4] y[4]: Max(x, y)", opset), maximum_as_where)) == fires


@pytest.mark.parametrize(("target", "fires"), [("ort-cpu", True), ("portable", False), ("tensorrt", False)])
def test_any_rule_is_held_to_tensorrts_operators(target, fires):
    assert ("BitwiseNot" in forced(program("int32 x[4]: Neg(x)"), negation_as_bitwise_not, target)) == fires


@pytest.mark.parametrize(("dtype", "fires"), [("float", True), ("int32", False)])
def test_any_rule_is_held_to_the_forms_that_tensorrt_needs_rewritten(dtype, fires):
    assert ("Relu" in forced(program(f"{dtype} x[4]: Abs(x)"), magnitude_by_relu)) == fires


def test_a_node_that_had_no_kernel_may_still_be_rewritten():
    model = parse("""g (bool[2,3] c, bool[2,3] x) => (bool[2,3] y) {
        d = Transpose(c) t = Transpose(x) n = Not(t) w = Where(d, t, n) y = Transpose(w)
    }""")
    assert ops(optimized(model)) == {"Not": 1, "Where": 1}


@pytest.mark.parametrize("target", ["portable", "tensorrt"])
def test_a_transpose_does_not_rise_into_uint8(target):
    assert not blockers(leaves("uint8 x[1,32,32,3]: Conv(T0312(Cast<to=1>(x)), W[4,3,3,3])", target=target))


@pytest.mark.parametrize(("width", "fires"), [(2, True), (1, False)])
def test_no_layer_norm_is_made_of_one_element(width, fires):
    """ONNX Runtime 1.22 refuses to run one."""
    text = f"x[3,{width}]: c = Sub(x, ReduceMean(x, [1])); Div(c, Sqrt(Add(ReduceMean(Mul(c, c), [1]), 1e-5)))"
    assert ("LayerNormalization" in ops(leaves(text))) == fires


def masked_assignment(dtype):
    return f"""g (bool[N] m, {dtype}[N,3] x, {dtype}[N,3] z) => ({dtype}[N,3] y) {{
        n = NonZero(m) i = Transpose(n) s = GatherND(x, i) y = ScatterND(z, i, s)
    }}"""


@pytest.mark.parametrize("dtype", ["bool", "int8", "int16", "uint8", "uint16", "uint32", "uint64", "float16"])
def test_masked_assignment_runs_in_every_type(dtype):
    assert "NonZero" not in ops(check(masked_assignment(dtype), target="tensorrt"))


def test_masked_assignment_keeps_the_largest_integers():
    x = np.array([[2**64 - 1, 2**63, 0]] * 2, np.uint64)
    result = optimized(parse(masked_assignment("uint64")), target="tensorrt")
    (y,) = session(result).run(None, {"m": np.array([True, False]), "x": x, "z": x[:, ::-1].copy()})
    assert y.tolist() == [[2**64 - 1, 2**63, 0], [0, 2**63, 2**64 - 1]]


@pytest.mark.parametrize("target", ["portable", "tensorrt", "ort-cpu"])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "double"])
def test_a_composite_is_spelled_out_in_every_type(dtype, target):
    model = parse(f"""g ({dtype}[2,8,4] x, {dtype}[4] s) => ({dtype}[2,4,8] y) {{
        t = Transpose<perm=[0,2,1]>(x) u = Transpose<perm=[0,2,1]>(y0) n = LayerNormalization(u, s)
        y0 = Neg(t) y = Transpose<perm=[0,2,1]>(n)
    }}""")
    assert not any(node.domain for node in optimized(model, target=target).graph.node)
