"""Each fusion that TensorRT's cost model assumes: it must count the kernels that the real builder makes in fp16."""

import pytest

from onnxopt.analysis.cost.model import KERNEL_SHARES
from onnxopt.analysis.shapes import Shapes
from onnxopt.graph import from_proto, to_proto
from onnxopt.passes.rules import Rewriter
from onnxopt.pipeline import Plan
from onnxopt.precision.half import recast
from onnxopt.precision.half.formats import FORMATS
from onnxopt.runtime.ort import evaluate
from tests.passes.programs import program

ROWS = "x[128,256] y[128,256]"
HEADS = "; ".join(f"{name} = T0213(Reshape(MatMul(x, W{name}[256,256]), [1,128,4,64]))" for name in "qkv")
ATTENDED = "Reshape(T0213(MatMul(Softmax(Mul(MatMul(q, T0132(k)), 0.125)), v)), [1,128,256])"
FUSIONS = {
    "elementwise work is one kernel": (f"{ROWS}: Mul(Tanh(Add(x, y)), y)", 1),
    "a reduction joins it": (f"{ROWS}: Mul(Softmax(Add(x, y)), y)", 1),
    "so does a norm": (f"{ROWS}: LayerNormalization(Add(x, y), G[256], B[256])", 1),
    "and a copy": (f"{ROWS}: Relu(Concat<axis=1>(Tanh(x), y))", 1),
    "a product takes its bias and activation": (f"{ROWS}: Relu(Add(MatMul(x, W[256,256]), B[256]))", 1),
    "and a residual": (f"{ROWS}: Add(MatMul(x, W[256,256]), y)", 1),
    "but no reduction": (f"{ROWS}: Softmax(MatMul(x, W[256,256]))", 2),
    "nor work on its operand": (f"{ROWS}: MatMul(Mul(Tanh(x), y), W[256,256])", 2),
    "a product reads a transpose as a view": (f"{ROWS}: MatMul(x, T10(y))", 1),
    "sibling products are merged": (f"{ROWS}: Mul(MatMul(x, V[256,256]), MatMul(x, W[256,256]))", 2),
    "attention is one kernel between two products": (f"x[1,128,256]: {HEADS}; MatMul({ATTENDED}, W[256,256])", 3),
}


def in_fp16(model):
    Shapes(editable := from_proto(model))
    recast.convert(editable, set(editable.graph.nodes), (), FORMATS["fp16"], interface=True)
    recast.convert_interface(editable, FORMATS["fp16"])
    return to_proto(editable)


@pytest.mark.parametrize(("text", "kernels"), FUSIONS.values(), ids=FUSIONS)
def test_the_estimate_counts_the_builders_kernels(text, kernels, builder):
    model = program(text)
    cost = Rewriter(from_proto(model), evaluate, Plan("tensorrt").destination, {}).ledger().total
    assert (cost.kernel_shares / KERNEL_SHARES, len(builder.kernels(in_fp16(model)))) == (kernels, kernels)
