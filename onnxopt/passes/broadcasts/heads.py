"""The Attention operator shares each head of keys and values among a group of queries by itself."""

from __future__ import annotations

from onnxopt.graph import Node, Value
from onnxopt.layout import Shuffle
from onnxopt.layout.labels import Blocked
from onnxopt.passes.broadcasts.repetition import WOULD_UNFUSE, Repetition
from onnxopt.passes.rules import Refusal, Rewrite, Rewriter, rule
from onnxopt.passes.shuffles.chains import shuffled

_HEAD_AXIS = 1


def _distinct_heads(rw: Rewriter, value: Value) -> Value | None:
    """x, if a value [batch, heads, sequence, size] has each head of x several times in a row, and no other copies."""
    if value.rank != 4 or not (repetition := Repetition.of(value)):
        return None
    try:
        runs = repetition.runs()
        heads, copies = runs[_HEAD_AXIS][:-1], runs[_HEAD_AXIS][-1]
        if not copies.repeats or sum(run.repeats for axis in runs for run in axis) > 1:
            return None
        batch, _, length, size = value.shape
        count = heads[0].size if heads else 1
        grouped = Shuffle.reshape(value.shape, (batch, count, copies.size, length, size))
        distinct = repetition.without_copies(grouped)._replace(target=(batch, count, length, size))
    except Blocked:
        return None
    return shuffled(rw, repetition.source, distinct)


@rule("Attention")
def group_heads(node: Node, rw: Rewriter) -> Rewrite:
    """attention(q, repeat(k), repeat(v)) -> attention(q, k, v), when both repeat each head equally often in a row."""
    if not rw.target.broadcasts_in_attention:
        return WOULD_UNFUSE
    if any(node.inputs[4:6]) or any(present.uses for present in node.outputs[1:3]):
        return Refusal("its cache holds the copies")
    keys, values = (_distinct_heads(rw, value) for value in node.inputs[1:3])
    if not keys or not values or keys.shape[_HEAD_AXIS] != values.shape[_HEAD_AXIS]:
        return Refusal("its keys and values do not repeat their heads alike")
    grouped = rw.like(node, node.inputs[0], keys, values, kv_num_heads=None, q_num_heads=None)
    return {old: new for old, new in zip(node.outputs, grouped.outputs, strict=True) if old.uses}
