"""What no pass touches comes out as it went in."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from onnxopt.graph import from_proto, load, save, to_proto
from tests.support import assert_same, optimized, parse

TEXTS = {
    "subgraphs with captures": """g (float[N] x, bool c, int64 n) => (float[N] y) <float k = {2}> {
        t = Neg(x)
        y = If(c) <then_branch = a () => (float[N] p) <float j = {3}> { p = Mul(t, j) },
            else_branch = b () => (float[N] q) {
                q = Loop(n, , t) <body = l (int64 i, bool go, float[N] s) => (bool go, float[N] u) { u = Mul(s, k) }>
            }> }""",
    "functions and custom operators": """<ir_version: 10, opset_import: ["" : 18, "local" : 1, "acme" : 3]>
        g (float[N] x) => (float[N] y) { t = local.F<a=2.0>(x) y, "" = acme.Op<s="é", l=["a","b"], f=[1.0]>(t, "", x) }
        <domain: "local", opset_import: ["" : 18]> F <a> (v) => (w) { w = Elu<alpha: float = @a>(v) }""",
    "containers": """<ir_version: 10, opset_import: ["" : 18, "ai.onnx.ml" : 3]>
        g (seq(float[N]) s, optional(float[2]) o, float[1,2] x) => (int64 n, bool h, seq(map(int64, float)) m) {
        n = SequenceLength(s) h = OptionalHasElement(o) m = ai.onnx.ml.ZipMap<classlabels_int64s=[1,2]>(x) }""",
    "IR 3": """<ir_version: 3, opset_import: ["" : 7]>
        g (float[2] x, float[2] w = {1,2}) => (float[2] y) { y = Add(x, w) }""",
    "defaults and unmade outputs": """g (float[2] x, float[2] w = {1,2}) => (float[2] x, float k, float[2] y)
        <float k = {1}, float unused = {2}> { y = Add(x, w) }""",
    "a plugin with the name of a later operator": """<ir_version: 8, opset_import: ["" : 17]>
        g (float[2] x) => (float[2] y) <float[2] t> { t = Gelu(x) y = Neg(t) }""",
}


def assert_unchanged(model, folder):
    assert to_proto(from_proto(model)) == model
    onnx.save(model, folder / "in.onnx")
    save(load(folder / "in.onnx"), folder / "out.onnx")
    assert onnx.load(folder / "out.onnx") == model


@pytest.mark.parametrize("name", TEXTS)
def test_structure(name, tmp_path):
    assert_unchanged(parse(TEXTS[name]), tmp_path)


@pytest.mark.parametrize("size", [3, 70_001])
@pytest.mark.parametrize("dtype", sorted(set(TensorProto.DataType.values()) - {0}), ids=TensorProto.DataType.Name)
def test_every_tensor_type(dtype, size, tmp_path):
    array = (np.arange(size) % 2).astype(helper.tensor_dtype_to_np_dtype(dtype))
    if dtype == TensorProto.STRING:
        array = array.astype(str).astype(object)
    model = parse("g (float x) => (float y) { y = Neg(x) }")
    model.graph.initializer.append(numpy_helper.from_array(array, "w"))
    assert_unchanged(model, tmp_path)
    (weight,) = load(tmp_path / "in.onnx").graph.initializers
    expected = numpy_helper.to_array(model.graph.initializer[0])
    assert weight.const.array().dtype == expected.dtype
    assert repr(weight.const.array().tolist()) == repr(expected.tolist())


def test_sparse_initializers_and_attributes(tmp_path):
    def sparse(name):
        values, indices = np.array([5], np.float32), np.array([1], np.int64)
        return helper.make_sparse_tensor(numpy_helper.from_array(values, name), numpy_helper.from_array(indices), [3])

    model = parse("g (float[3] x) => (float[3] y) { y = Sum(x, w, k) }")
    model.graph.sparse_initializer.append(sparse("w"))
    model.graph.node.insert(0, helper.make_node("Constant", [], ["k"], sparse_value=sparse("")))
    assert_unchanged(model, tmp_path)
    assert optimized(model).graph.sparse_initializer == model.graph.sparse_initializer


def test_metadata_at_every_level(tmp_path):
    model = parse("g (float[2] x) => (float[2] y) <float[9000] w = ?> { y = Add(x, w) }")
    graph = model.graph
    for message in (model, graph, graph.node[0], graph.input[0], graph.output[0], graph.initializer[0]):
        message.doc_string = "about"
        message.metadata_props.add(key="key", value="value")
    model.producer_name, model.model_version, graph.node[0].name = "maker", 7, "sum"
    graph.input[0].type.denotation = "IMAGE"
    assert_unchanged(model, tmp_path)


def test_nodes_out_of_order_are_sorted():
    model = parse("g (float[2] x) => (float[2] y) { y = Neg(b) b = Exp(a) a = Tanh(x) }")
    result = to_proto(from_proto(model))
    assert [node.op_type for node in result.graph.node] == ["Tanh", "Exp", "Neg"]
    assert_same(model, result)


def test_a_long_chain_does_not_recurse():
    model = parse("g (float[2] v0) => (float[2] v5000) { }")
    model.graph.node.extend(helper.make_node("Neg", [f"v{i}"], [f"v{i + 1}"]) for i in reversed(range(5000)))
    assert to_proto(from_proto(model)).graph.node[0].input == ["v0"]


def test_the_journal_takes_every_edit_back():
    proto = parse(TEXTS["subgraphs with captures"])
    model = from_proto(proto)
    negation, choice = model.graph.sorted()
    model.graph.replace(choice.output, negation.output)
    model.graph.remove(choice)
    assert len(negation.output.uses) == 1
    model.graph.journal.undo(0)
    assert to_proto(model) == proto
