"""What the graph tells of an output."""

import pytest

from onnxopt.analysis.outputs import output_facts
from onnxopt.analysis.shapes import Shapes
from onnxopt.graph import from_proto
from onnxopt.layout.output_facts import OutputFacts
from tests.passes.programs import program

CONV = "x[N,4,H,W]: c = Conv(x, K[6,4,1,1]);"
GRID = "x[1,4,5,5]: c = Conv(x, K[21,4,1,1]);"
DENSE = "x[N,T,4]: m = MatMul(x, W[4,6]);"


def logits(axis):
    return OutputFacts(axis, may_be_logits=True)


@pytest.mark.parametrize(
    ("text", "facts"),
    [
        (f"{CONV} c", logits(-3)),
        (f"{CONV} Transpose<perm=[0,2,3,1]>(c)", logits(-1)),
        (f"{CONV} Flatten(GlobalAveragePool(c))", logits(-1)),
        (f"{CONV} ReduceMean<keepdims=0>(c, [2])", logits(-2)),
        (f"{CONV} Reshape(c, [0,0,-1])", logits(-2)),
        (f"{CONV} Relu(c)", OutputFacts(-3)),
        (f"{CONV} Softmax<axis=2>(c)", OutputFacts(-2, has_probabilities=True)),
        (f"{CONV} ArgMax<axis=1>(c)", OutputFacts()),
        (
            f"{GRID} Reshape(Mul(Sigmoid(Transpose<perm=[0,1,3,4,2]>(Reshape(c, [1,3,7,5,5]))), S[7]), [1,-1,7])",
            OutputFacts(-1, has_probabilities=True),
        ),
        (f"{DENSE} Where(Greater(m, 0.0), Add(m, B[6]), -10000.0)", logits(-1)),
        (f"{DENSE} Gather<axis=1>(m, 0)", logits(-1)),
        (f"{DENSE} Div(m, ReduceL2(m, [2]))", OutputFacts(-1)),
        (f"{DENSE} Transpose<perm=[0,2,1]>(m); MatMul(m, V[6,6])", OutputFacts(-2)),
        ("x[N,T,4]: Squeeze(MatMul(x, W[4,1]), [2])", OutputFacts(None, has_one_channel=True, may_be_logits=True)),
        ("x[N,T,4]: Neg(x)", OutputFacts()),
    ],
)
def test_the_channel_axis_and_what_it_holds(text, facts):
    Shapes(model := from_proto(program(text)))
    assert next(iter(output_facts(model).values())) == facts
