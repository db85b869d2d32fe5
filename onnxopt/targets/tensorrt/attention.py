"""Attention in the forms that TensorRT's kernel takes with the fewest copies."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Mapping

import numpy as np

from onnxopt.analysis.attention import feeds_attention, mixing_of, multiplies_activations, scores_of
from onnxopt.analysis.patterns import Scaling
from onnxopt.graph import Array, Node, Value
from onnxopt.layout import Shuffle, Step
from onnxopt.layout.labels import Blocked
from onnxopt.layout.shuffle import factorize
from onnxopt.ops.crossing import Crossing, chain, cross, past_shuffles
from onnxopt.ops.parameters import numbers
from onnxopt.passes.chunks.projections import cut_from_weights
from onnxopt.passes.projection import Projection
from onnxopt.passes.rules import Refusal, Rewrite, Rewriter, rule
from onnxopt.passes.shuffles.chains import reshaped, shuffled, transposed
from onnxopt.passes.shuffles.region import CrossingCache, Region
from onnxopt.passes.shuffles.switch import switch
from onnxopt.symbolic import Dim, divide_exactly, product
from onnxopt.targets.tensorrt.cost import HEAD_MULTIPLE, is_scale_of_heads

_MOST_NODES = 4096


def _widened(to_heads: Shuffle, channels: int, axis: int, size: int) -> Shuffle | None:
    """The same shuffle for heads of another size, if it makes `axis` from the last factor of the channel axis."""
    if not (factorized := factorize(to_heads)):
        return None
    splits, groups = factorized
    if groups[axis] != (head := (channels, len(splits[channels]) - 1),):
        return None
    sizes = {(at, k): factor for at, factors in enumerate(splits) for k, factor in enumerate(factors)} | {head: size}
    source = [product(size for (at, _), size in sizes.items() if at == own) for own in range(len(splits))]
    steps = Step.of(list(sizes.values()), [list(sizes).index(piece) for piece in itertools.chain(*groups)])
    return Shuffle(tuple(source), steps, tuple(product(map(sizes.__getitem__, group)) for group in groups))


def _padded(array: Array, axis: int, old: int, new: int) -> Array:
    heads = array.reshape(*array.shape[:axis], -1, old, *array.shape[axis + 1 :])
    heads = np.pad(heads, [(0, (new - old) * (at == axis + 1)) for at in range(heads.ndim)])
    return heads.reshape(*array.shape[:axis], -1, *array.shape[axis + 1 :])


def _operand(rw: Rewriter, value: Value, axis: int, old: int, new: int) -> Value | None:
    if (scaling := Scaling.of(value.producer)) and len(value.uses) == 1 and 0 < abs(scaling.factor) < math.inf:
        inner = _heads(rw, scaling.x, axis, old, new)
        return rw.like(scaling.node, *scaling.node.inputs[: scaling.slot], inner).output if inner else None
    return _heads(rw, value, axis, old, new)


def _heads(rw: Rewriter, value: Value, axis: int, old: int, new: int) -> Value | None:
    top, to_heads = chain(value, private=True)
    if len(top.uses) != 1:
        return None
    if (split := top.made_by("Split")) and not isinstance(parts := cut_from_weights(split, rw), Refusal):
        top, to_part = chain(parts[top])
        to_heads = to_part.then(to_heads)
    projection = Projection.ending_at(top)
    if not projection or projection.groups > 1 or not (wider := _widened(to_heads, projection.axis, axis, new)):
        return None
    pad, filters = functools.partial(_padded, axis=0, old=old, new=new), projection.filters // old * new
    padded = projection.derive(pad, filters=filters)
    return shuffled(rw, (padded.with_bias(pad, filters=filters) if padded.bias else padded).build(rw), wider)


@rule("Softmax", enables=("affine", "norm-bias", "attention-bias", "siblings"), growth=0.15)
def pad_heads(node: Node, rw: Rewriter) -> Rewrite:
    """softmax(q @ k) @ v @ W -> the same with zeros after each head of q, k and v, and in the rows of W."""
    scores, mix = scores_of(node), mixing_of(node)
    if not scores or not mix:
        return Refusal("it is no attention")
    q, k, v = *scores.product.inputs, mix.inputs[1]
    (old,) = numbers(q.shape[-1:])
    if not old % HEAD_MULTIPLE or {k.shape[-2], v.shape[-1]} != {old}:
        return Refusal("its heads fit already, or differ in size")
    new, merged = old + -old % HEAD_MULTIPLE, past_shuffles(mix.output)
    (top, from_heads), last = chain(merged), Projection.of(merged.sole_consumer)
    if top is not mix.output or not last or last.groups > 1 or last.node.graph is not node.graph:
        return Refusal("no dense projection alone reads its result")
    queries, keys, values = (_operand(rw, x, axis, old, new) for x, axis in ((q, -1), (k, -2), (v, -1)))
    if not (queries and keys and values and (wider := _widened(from_heads.inverse(), last.axis, -1, new))):
        return Refusal("its heads are not cut straight from projections")
    y = rw.op("MatMul", queries, keys)
    for step, slot in (*scores.path, (node, 0)):
        y = rw.like(step, *step.inputs[:slot], y).output
    wide = last.derive(functools.partial(_padded, axis=1, old=old, new=new), channels=last.channels // old * new)
    return {last.output: wide.build(rw, shuffled(rw, rw.op("MatMul", y, values), wider.inverse()))}


def _twice(rw: Rewriter, value: Value, to_rows: Shuffle) -> Value | None:
    """[keys, 2, depth] from a projection with each filter twice, if `to_rows` gives its rows back from the value."""
    top, from_rows = chain(value, private=True)
    projection = Projection.ending_at(top) if len(top.uses) == 1 else None
    keys, depth = to_rows.target
    if not projection or projection.is_conv or projection.filters != depth or from_rows.then(to_rows).steps:
        return None
    return reshaped(rw, Projection.joined([projection, projection]).build(rw), keys, 2, depth)


@rule("Softmax", enables=("affine", "attention-bias", "shuffles"), growth=1)
def pair_queries(node: Node, rw: Rewriter) -> Rewrite:
    """softmax(q @ k) @ v of one head -> two heads with the same k and v, one for the even queries and one for the odd.

    TensorRT fuses no attention of one head in a batch of one. This pays where there are far fewer keys than queries.
    """
    scores, mix = scores_of(node), mixing_of(node)
    if not scores or not mix or product(node.output.shape[:-2]) != 1 or product(mix.output.shape[:-2]) != 1:
        return Refusal("it is no attention of one head")
    if any(step.op not in ("Mul", "Div") for step, _ in scores.path):
        return Refusal("its scores are masked or regrouped")
    q, k, v = *scores.product.inputs, mix.inputs[1]
    (length, depth), (count, width) = q.shape[-2:], v.shape[-2:]
    pairs = divide_exactly(length, 2)
    keys = _twice(rw, k, Shuffle.transpose((depth, count), (1, 0)))
    values = _twice(rw, v, Shuffle.identity((count, width)))
    if not (pairs and keys and values):
        return Refusal("its queries may be odd in number, or its keys and values are not projections")
    queries = transposed(rw, reshaped(rw, q, pairs, 2, depth), 1, 0, 2)
    y = rw.op("MatMul", queries, transposed(rw, keys, 1, 2, 0))
    for step, slot in scores.path:
        y = rw.like(step, *step.inputs[:slot], y).output
    mixed = rw.op("MatMul", rw.op("Softmax", y, axis=y.rank - 1), transposed(rw, values, 1, 0, 2))
    rows = transposed(rw, reshaped(rw, mixed, 2, pairs, width), 1, 0, 2)
    return {mix.output: reshaped(rw, rows, *mix.output.shape)}


@rule("Split")
def transpose_before_split(node: Node, rw: Rewriter) -> Rewrite:
    """t(x_1), x_2, ... for split(x) -> y_1, t⁻¹(y_2), ... for split(t(x)), so that one copy makes all heads."""
    top, shuffle = chain(heads := past_shuffles(node.output))
    if top is not node.output or not shuffle.steps or not feeds_attention(heads):
        return Refusal("its first part is not transposed for an attention")
    if _is_read_in_place(node, heads):
        return Refusal("attention can read these projections with no copy at all")
    try:
        return switch(rw, {node: cross(node, len(node.inputs), shuffle)})
    except Blocked as cause:
        return Refusal(str(cause))


def _is_read_in_place(split: Node, heads: Value) -> bool:
    projection = Projection.ending_at(chain(split.inputs[0])[0])
    is_bare = projection is not None and projection.bias is None
    return is_bare and all(multiplies_activations(reader) or is_scale_of_heads(reader) for reader in heads.consumers)


@rule("MatMul", enables=("gathers", "shuffles", "rows"))
def sequence_first(mix: Node, rw: Rewriter) -> Rewrite | Iterator[Rewrite]:
    """f(x) -> t⁻¹(f(t(x))), for the row-wise f around an attention and the t that orders its rows [token, batch].

    The kernel has one stride for the batch and the heads together. Projections whose rows are [batch, token] have no
    such stride, and cost a copy on each side of every attention. Rows that are [token, batch] need none, and the
    operators between two attentions take either order, so a whole stack of blocks is reordered once.
    """
    weights, values = mix.inputs
    if not weights.made_by("Softmax", "Where", "Cast") or not multiplies_activations(mix) or values.rank < 3:
        return Refusal("it mixes no values by attention")
    merged = past_shuffles(mix.output)
    last = Projection.of(merged.sole_consumer)
    if not last or last.is_conv:
        return Refusal("no projection alone reads its result")
    length = mix.output.shape[-2]
    batch = divide_exactly(product(merged.shape[:-1]), length)
    if not batch or rw.sizes.dim(batch) == 1 or rw.sizes.dim(length) == 1:
        return Refusal("it has one sequence, or one token")
    (top, from_heads), (projected, to_heads) = chain(merged), chain(values)
    views = {}
    if top is mix.output and (rows := _as_rows(mix.output, batch)):
        views[merged] = from_heads.inverse().then(rows)
    if rows := _as_rows(values, batch):
        views[projected] = to_heads.then(rows)
    views = {start: view for start, view in views.items() if view.steps}
    return _reordered(rw, views) if views else Refusal("its rows are in that order already")


def _as_rows(heads: Value, batch: Dim) -> Shuffle | None:
    """From [batch, head, token, depth] to [token × batch, head × depth]."""
    *leading, length, depth = heads.shape
    count = divide_exactly(product(leading), batch)
    if not count:
        return None
    return Shuffle(heads.shape, Step.of((batch * count, length, depth), (1, 0, 2)), (length * batch, count * depth))


def _reordered(rw: Rewriter, views: Mapping[Value, Shuffle]) -> Iterator[Rewrite]:
    """Switch all that the views can be carried across. This is done only if the engine asks for it."""
    crossings: dict[Node, Crossing] = {}
    for start, view in views.items():
        region = Region(rw.graph, start, view, rw.memo(CrossingCache), _MOST_NODES)
        for node, crossing in region.crossings.items():
            if not _works_on_heads(node, rows=view.target[0]):
                crossings.setdefault(node, crossing)
    yield switch(rw, crossings) if crossings else Refusal("no operator can take that order")


def _works_on_heads(node: Node, rows: Dim) -> bool:
    """Whether it is a node such as a rotary embedding, which is part of a copy anyway and has shared tables."""
    return product(node.output.shape[:-1]) != rows and feeds_attention(node.output)
