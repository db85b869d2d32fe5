import numpy as np
import onnx
import pytest

from onnxopt.graph import from_proto, to_proto
from onnxopt.passes.rules import Rewriter
from onnxopt.passes.shape_nodes import materialize, reshape
from onnxopt.pipeline import Plan
from onnxopt.symbolic import evaluate, maximum, symbol, unknown
from tests.support import feeds, parse, session

N, M = symbol("N"), symbol("M")
SIZES = [(3, 5), (1, 1), (0, 2), (2, 0), (0, 0)]


def rewriter(shape, opset=18):
    model = from_proto(parse(f"g (float[{shape}] x) => (float[] y) {{ y = Relu(x) }}", opset))
    return Rewriter(model, lambda _: None, Plan().destination, {}), model.graph.outputs[0]


def runs(rw, value, dims):
    """What the value is in each run, and what the dimensions are."""
    rw.graph.set_outputs([value], [onnx.ValueInfoProto(name="result")])
    model = to_proto(rw.model)
    for feed in feeds(model, SIZES):
        sizes = {dim.atom: n for dim, n in zip(rw.graph.inputs[0].shape, feed["x"].shape, strict=True) if dim in (N, M)}
        yield session(model).run(None, feed)[0], [evaluate(dim, sizes.__getitem__) for dim in dims]


@pytest.mark.parametrize("opset", [13, 18])
@pytest.mark.parametrize(
    ("dims", "count"), [((2, 3), 0), ((N, M, 4), 1), ((M, N), 2), ((7, (M + 1) // 2), 5), ((maximum(N * M - 2, 0),), 6)]
)
def test_materialize(dims, count, opset):
    rw, _ = rewriter("N,M,4", opset)
    value = materialize(rw, dims)
    assert len(rw.graph.nodes) <= 1 + count
    for actual, expected in runs(rw, value, dims):
        np.testing.assert_array_equal(actual, expected)


def test_materialize_divides_a_multiple():
    rw, y = rewriter("N,M,4")
    found = rw.op("NonZero", y)
    count = found.shape[1]
    value = materialize(rw, [count], [rw.op("Concat", found, found, axis=1)])
    assert (value.producer.op, value.type.data) == ("Div", (count,))


def test_materialize_shares_only_live_nodes():
    rw, _ = rewriter("N,M,4")
    mark = rw.graph.journal.mark()
    first = materialize(rw, [N * M, 2])
    assert materialize(rw, [N * M, 2]) is first
    rw.graph.journal.undo(mark)
    assert materialize(rw, [N * M, 2]).producer.alive


def test_materialize_refuses_what_no_value_tells():
    rw, y = rewriter("N,M,4")
    assert materialize(rw, [unknown()], [y]) is None
    found = rw.op("NonZero", y)
    assert materialize(rw, [found.shape[1] + 1], [found])


@pytest.mark.parametrize(
    ("source", "shape", "op", "is_constant"),
    [
        ("N,M,4", (N, M, 2, 2), "Reshape", True),
        ("N,M,4", (N * M, 4), "Reshape", True),
        ("N,M,4", (N, M * 4), "Flatten", True),
        ("N,M,4", (1, N, M, 4), "Unsqueeze", True),
        ("1,N,M", (N, M), "Squeeze", True),
        ("N,M,4", (N, M * 2, 2), "Reshape", False),
        ("N,M,4", (M, N, 4), "Reshape", False),
    ],
)
def test_reshape_is_exact_for_empty_tensors_too(source, shape, op, is_constant):
    rw, y = rewriter(source)
    result = reshape(rw, y, shape)
    assert (result.producer.op, all(value.const for value in result.producer.inputs[1:])) == (op, is_constant)
    for actual, expected in runs(rw, result, shape):
        assert list(actual.shape) == expected
