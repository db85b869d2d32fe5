"""BERT's attention, which the provider fuses into one operator only if it is written exactly so:

    q, k, v = Transpose(Reshape(x @ W + b)), each with its own W and b
    mask    = (1 - Cast(Unsqueeze(Unsqueeze(m)))) * c, where the Cast may be missing
    y       = Reshape(Transpose(Softmax(q @ k / d + mask) @ v)) @ W + b

Folding the scale or a bias, or merging the projections, would save one kernel and lose the fusion.
"""

from __future__ import annotations

from onnxopt.graph import Node, Value

_Path = tuple[tuple[int, str], ...]
"""Steps towards the inputs: an operand's slot, and the operator that must make it."""

_HEADS: _Path = ((0, "Reshape"), (0, "Add"), (0, "MatMul"))
_SCORES: _Path = ((0, "Add"), (0, "Div"), (0, "MatMul"))
_MASK: _Path = ((0, "Add"), (1, "Mul"), (0, "Sub"))
_MASKS: tuple[_Path, ...] = (
    (*_MASK, (1, "Cast"), (0, "Unsqueeze"), (0, "Unsqueeze")),
    (*_MASK, (1, "Unsqueeze"), (0, "Unsqueeze")),
)
_LAST_OPSET = 13  # the pattern names the versions of its operators, and none that is later
_AFTER_SOFTMAX = ("MatMul", "Transpose", "Reshape", "MatMul", "Add")


def attention_around(softmax: Node) -> list[Node]:
    """All the nodes of the pattern around a Softmax, or none."""
    after = _readers(softmax.output, _AFTER_SOFTMAX)
    mask = [node for path in _MASKS for node in _makers(softmax, path)]
    if not (after and mask) or softmax.graph.opset > _LAST_OPSET:
        return []
    q = _makers(softmax, (*_SCORES, (0, "Transpose"), *_HEADS))
    k = _makers(softmax, (*_SCORES, (1, "Transpose"), *_HEADS))
    v = _makers(after[0], ((1, "Transpose"), *_HEADS))
    is_self_attention = q and k and v and q[-1].inputs[0] is k[-1].inputs[0] is v[-1].inputs[0]
    return [softmax, *after, *mask, *q, *k, *v] if is_self_attention else []


def _makers(node: Node, path: _Path) -> list[Node]:
    found = []
    for slot, op in path:
        maker = node.input(slot).made_by(op)
        if not maker:
            return []
        found.append(node := maker)
    return found


def _readers(value: Value, ops: tuple[str, ...]) -> list[Node]:
    found = []
    for op in ops:
        reader = value.sole_consumer
        if not reader or reader.op != op:
            return []
        found.append(reader)
        value = reader.output
    return found
