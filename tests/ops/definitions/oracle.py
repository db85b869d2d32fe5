"""Holds a definition against ONNX Runtime's own kernel."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from packaging.version import Version

from onnxopt.analysis.shapes import Shapes
from onnxopt.graph import from_proto, to_proto
from onnxopt.graph.dimensions import dimension_names
from onnxopt.ops.definitions.instantiate import NotCovered, instantiate
from onnxopt.passes.rules import Rewriter
from onnxopt.pipeline import Plan
from onnxopt.symbolic import evaluate, is_resolved
from tests.support import session

RNG = np.random.default_rng(0)
PRECISIONS = pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float16, 4e-3)])


def needs_runtime(release):
    """Skip a test on an ONNX Runtime that is older than the kernel that it is held against."""
    import onnxruntime as ort  # after onnxopt, which turns its telemetry off

    return pytest.mark.skipif(Version(ort.__version__) < Version(release), reason=f"it needs ONNX Runtime {release}")


class Weight:
    """An operand that is stored in the model."""

    def __init__(self, array):
        self.array = np.asarray(array)


class Dynamic:
    """An operand of which these axes are declared as symbols: Dynamic(x, "B", "S") names the first two."""

    def __init__(self, array, *names):
        self.array, self.names = np.asarray(array), names


def floats(*shape, dtype=np.float32):
    return RNG.standard_normal(shape).astype(dtype)


def call(op, *operands, outputs="y", opset=18, **attrs):
    """A model of one node, and its feed. An operand that is None is left out, and so is an output named _."""
    domain, _, name = op.rpartition(".")
    names = ["" if operand is None else f"x{slot}" for slot, operand in enumerate(operands)]
    results = ["" if result == "_" else result for result in outputs.split()]
    attrs = {key.removesuffix("_"): content for key, content in attrs.items()}
    graph = helper.make_graph([helper.make_node(name, names, results, domain=domain, **attrs)], "call", [], [])
    graph.output.extend(onnx.ValueInfoProto(name=result) for result in results if result)
    feed = {}
    for label, operand in zip(names, operands, strict=True):
        if isinstance(operand, Weight):
            graph.initializer.append(numpy_helper.from_array(operand.array, label))
        elif label:
            given = operand if isinstance(operand, Dynamic) else Dynamic(operand)
            feed[label] = array = given.array
            dims = [name or size for name, size in zip((*given.names, *[None] * 8), array.shape, strict=False)]
            graph.input.append(helper.make_tensor_value_info(label, helper.np_dtype_to_tensor_dtype(array.dtype), dims))
    imports = [helper.make_opsetid(*entry) for entry in {"": opset, "com.microsoft": 1, "ai.onnx.ml": 3}.items()]
    return helper.make_model(graph, opset_imports=imports, ir_version=10 if opset < 23 else 11), feed


def declared(op, *operands, **options):
    """As `call`, with the outputs' types and ranks declared, as a model that is to be optimized has them."""
    model, feed = call(op, *operands, **options)
    for info, array in zip(model.graph.output, session(model).run(None, feed), strict=True):
        dtype = helper.np_dtype_to_tensor_dtype(array.dtype)
        info.type.CopyFrom(helper.make_tensor_type_proto(dtype, [None] * array.ndim))
    return model, feed


def expanded(model):
    """The model with its one node replaced by the definition, and nothing else done."""
    editable = from_proto(model)
    (node,) = editable.graph.nodes
    Shapes(editable, dimension_names(editable.graph))  # as if operators before it had proven the names true
    rw = Rewriter(editable, lambda _: None, Plan().destination, {})
    for old, new in zip(node.outputs, instantiate(node, node.inputs, rw), strict=True):
        editable.graph.replace(old, new)
    editable.graph.remove(node)
    return to_proto(editable)


def agrees(op, *operands, tolerance=1e-5, **options):
    """Assert that a call and its expansion give the same outputs, of the types that inference says."""
    model, feed = call(op, *operands, **options)
    expected = session(model).run(None, feed)
    result = expanded(model)
    for want, got in zip(expected, session(result).run(None, feed), strict=True):
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        scale = np.abs(want[np.isfinite(want)].astype(float)).max(initial=1)
        np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * scale)
    assert_types(model, feed, expected)
    for info, want in zip(result.graph.output, expected, strict=True):
        info.type.CopyFrom(helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(want.dtype), want.shape))
    onnx.checker.check_model(result, full_check=True)
    return result


def refused(reason, op, *operands, **options):
    """Assert that the definition does not cover a call, and that the refusal has these words."""
    model, _ = call(op, *operands, **options)
    with pytest.raises(NotCovered, match=reason):
        expanded(model)


def assert_types(model, feed, outputs):
    editable = from_proto(model)
    Shapes(editable, dimension_names(editable.graph))
    sizes = {
        dim.atom: size
        for value in editable.graph.inputs
        for dim, size in zip(value.shape, feed[value.name].shape, strict=True)
        if not isinstance(dim, int)
    }
    for value, array in zip(editable.graph.outputs, outputs, strict=True):
        assert value.dtype == helper.np_dtype_to_tensor_dtype(array.dtype)
        for dim, size in zip(value.shape, array.shape, strict=True):
            assert not is_resolved(dim) or evaluate(dim, sizes.__getitem__) == size
