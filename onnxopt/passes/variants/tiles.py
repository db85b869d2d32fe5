"""Long attention in tiles that fit the cache."""

from __future__ import annotations

import math

from onnxopt.analysis.attention import mixing_of, scores_of
from onnxopt.graph import Node, Value
from onnxopt.ops.parameters import numbers
from onnxopt.passes.rules import Refusal, Rewrite, Rewriter, rule

_TILE_BYTES = 4 << 20  # the scores of one tile: few enough to stay in the cache, and enough for threads to share
_MOST_TILES = 128


@rule("Softmax")
def tile(node: Node, rw: Rewriter) -> Rewrite:
    """Attention -> the same for each head and block of rows, so that the scores never leave the cache."""
    scores, mix = scores_of(node), mixing_of(node)
    if not scores or not mix or node.output.rank < 3:
        return Refusal("it is no attention")
    if any(step.op == "Reshape" for step, _ in scores.path) or rw.sizes.bytes(node.output) < 2 * _TILE_BYTES:
        return Refusal("its scores are small or reshaped")
    heads, rows = numbers(node.output.shape[-3:-1])
    blocks = min(math.ceil(rw.sizes.bytes(node.output) / heads / _TILE_BYTES), rows, max(_MOST_TILES // heads, 1))
    if heads * blocks == 1:
        return Refusal("it is one row of one head already")
    sizes = [rows // blocks + (block < rows % blocks) for block in range(blocks)]

    def parts(value: Value, axis: int, lengths: list[int]) -> list[Value]:
        if value.rank < -axis or len(lengths) == 1 or numbers([value.shape[axis]]) == (1,):
            return [value] * len(lengths)
        return list(rw.node("Split", [value], len(lengths), {"axis": value.rank + axis, "split": lengths}).outputs)

    def tiles(value: Value) -> list[list[Value]]:
        return [parts(head, -2, sizes) for head in parts(value, -3, [1] * heads)]

    def joined(values: list[Value], axis: int) -> Value:
        return rw.op("Concat", *values, axis=values[0].rank + axis)

    q, k, v = tiles(scores.product.inputs[0]), *(parts(n.inputs[1], -3, [1] * heads) for n in (scores.product, mix))
    others = [[None if at == slot else tiles(x) for at, x in enumerate(step.inputs)] for step, slot in scores.path]

    def attend(head: int, block: int) -> Value:
        value = rw.op("MatMul", q[head][block], k[head])
        for (step, _), operands in zip(scores.path, others, strict=True):
            value = rw.like(step, *(tiled[head][block] if tiled else value for tiled in operands)).output
        return rw.op("MatMul", rw.like(node, value).output, v[head])

    return {mix.output: joined([joined([attend(h, b) for b in range(blocks)], -2) for h in range(heads)], -3)}
