"""Small models that are easy to get wrong, each under every target. A case's first line says what it guards."""

from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import pytest

from onnxopt.passes.catalog import TARGETS
from tests.support import feeds, is_valid, optimized, session

CASES = sorted(Path(__file__).with_name("hazards").glob("*.onnxtxt"))
SIZES = [(3, 5, 2), (1, 1, 1), (7, 2, 4), (2, 2, 6), (4, 1, 3), (5, 6, 7)]
GROWTH_ALLOWED = 64 << 10


def all_feeds(model):
    """Inputs that have defaults are both left out and fed."""
    yield from feeds(model, SIZES)
    if model.ir_version >= 4 and {t.name for t in model.graph.initializer} & {v.name for v in model.graph.input}:
        bare = onnx.ModelProto()
        bare.graph.input.extend(model.graph.input)
        yield from feeds(bare, SIZES)


def assert_close(expected, actual):
    if isinstance(expected, list):
        for pair in zip(expected, actual, strict=True):
            assert_close(*pair)
    elif expected.dtype.kind == "f":
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5, strict=True)
    else:
        np.testing.assert_array_equal(actual, expected, strict=True)


def interface(model):
    weights = {tensor.name for tensor in model.graph.initializer} if model.ir_version < 4 else set()
    outputs = [(v.name, v.type.WhichOneof("value"), v.type.tensor_type.elem_type) for v in model.graph.output]
    metadata = model.doc_string, model.domain, model.model_version, list(model.metadata_props)
    return [value for value in model.graph.input if value.name not in weights], outputs, metadata


def custom_ops(model):
    return sorted((n.domain, n.op_type) for n in model.graph.node if n.domain or not onnx.defs.has(n.op_type))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("case", CASES, ids=lambda path: path.stem)
def test_hazard_survives(case, target):
    before = onnx.parser.parse_model(case.read_text(encoding="utf-8"))
    after = optimized(before, target=target)
    assert is_valid(after) or not is_valid(before)
    assert interface(after) == interface(before)
    assert after.ByteSize() <= before.ByteSize() + GROWTH_ALLOWED
    if case.stem.startswith("qdq_"):
        assert any(node.op_type == "DequantizeLinear" for node in after.graph.node)
    if case.stem.startswith("norun_"):
        assert custom_ops(after) == custom_ops(before)
        return
    original, result = session(before), session(after)
    for feed in all_feeds(before):
        outputs = result.run(None, feed)
        if case.stem.startswith("random_"):
            assert not any(map(np.array_equal, outputs, result.run(None, feed)))
        else:
            assert_close(original.run(None, feed), outputs)
