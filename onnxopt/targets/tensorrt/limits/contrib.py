"""The operators from outside the standard that TensorRT-RTX's parser knows, and the forms of them that it refuses.

It also knows GroupQueryAttention and MatMulNBits, but only as plugins that it does not come with.
"""

from __future__ import annotations

from onnxopt.graph import Node
from onnxopt.targets.tensorrt.limits.limits import Restriction

_ATTENTION = ("com.microsoft::MultiHeadAttention",)
_ROTARY = ("com.microsoft::RotaryEmbedding",)
KNOWN = frozenset({
    *_ATTENTION, *_ROTARY, "ImageScaler", "ParametricSoftplus", "ScaledTanh", "SimplifiedLayerNormalization",
    "com.microsoft::DequantizeLinear", "com.microsoft::Gelu", "com.microsoft::QuantizeLinear",
    "com.microsoft::SkipSimplifiedLayerNormalization", "com.microsoft::Trilu",
})  # fmt: skip


def _has_several_results(node: Node) -> bool:
    return any(value.name != "" for value in node.outputs[1:])


def _lacks_plain_operands(node: Node) -> bool:
    operands = (node.input(slot) for slot in range(3))
    return any(not value or (value.type.shape is not None and value.rank != 3) for value in operands)


def _shares_positions(node: Node) -> bool:
    x, positions = (node.input(slot).type.shape for slot in (0, 1))
    return bool(x and positions and (len(positions) != 2 or (positions[0] == 1 and x[0] != 1)))


def _leaves_heads_open(node: Node) -> bool:
    return len(node.input(0).type.shape or ()) == 3 and not node.attrs.get("num_heads")


RESTRICTIONS = (
    Restriction((*_ATTENTION, "SimplifiedLayerNormalization"), _has_several_results, "gives only its first result"),
    Restriction(_ATTENTION, lambda n: any(map(n.input, (3, 4, 6, 7))), "takes no bias, padding mask or past"),
    Restriction(_ATTENTION, _lacks_plain_operands, "takes only a query, a key and a value of rank 3"),
    Restriction(_ROTARY, _shares_positions, "needs a position for each token of each sequence"),
    Restriction(_ROTARY, _leaves_heads_open, "needs num_heads for an operand of rank 3"),
)


def problem(node: Node) -> str | None:
    return next((each.problem for each in RESTRICTIONS if node.op in each.ops and each.applies(node)), None)
