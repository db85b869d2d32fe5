"""Which weights move in their last bit, to show how far a model amplifies rounding."""

import numpy as np
import onnx
import pytest

from onnxopt import graph
from onnxopt.optimizer.rounding import nudge
from tests.examples import normal, parse, run
from tests.passes.programs import program


@pytest.mark.parametrize(
    ("call", "moves"),
    [("MatMul(x, W[64,64])", True), ("LayerNormalization(x, W[64])", True), ("Mul(x, W[64])", False)],
)
def test_products_and_normalizations_are_nudged(tmp_path, call, moves):
    onnx.save(program(f"x[2,64]: {call}"), tmp_path / "model.onnx")
    model = graph.load(tmp_path / "model.onnx")
    (node,) = model.graph.nodes
    before = node.inputs[1].const.array()
    assert nudge(model, seed=0) == moves
    after = node.inputs[1].const.array()
    assert (before != after).any() == moves
    np.testing.assert_array_max_ulp(before, after, maxulp=1)


@pytest.mark.parametrize("kept_as", ["a Constant node", "a default", "an initializer"])
@pytest.mark.parametrize("product", ["MatMul (x, t)", 'Einsum <equation = "i,ij->j"> (x, t)'])
def test_the_saved_model_has_the_nudged_weights_wherever_they_were_kept(kept_as, product):
    model = parse(f"g (float[64] x) => (float[64] y) {{ t = Transpose (w) y = {product} }}", w=normal(64, 64))
    if kept_as == "a Constant node":
        model.graph.node.insert(0, onnx.helper.make_node("Constant", [], ["w"], value=model.graph.initializer.pop()))
    elif kept_as == "a default":
        model.graph.input.append(onnx.helper.make_tensor_value_info("w", onnx.TensorProto.FLOAT, [64, 64]))
    nudged = graph.from_proto(model)
    assert nudge(nudged, seed=0)
    (before,), (after,) = run(model, x=normal(64)), run(graph.to_proto(nudged), x=normal(64))
    assert 0 < np.abs(after - before).max() < 1e-4
