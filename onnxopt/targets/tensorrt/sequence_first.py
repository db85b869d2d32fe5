"""The tokens of a batch in the order that TensorRT's attention kernel reads and writes them.

The kernel has one stride for the batch and the heads together. Projections whose rows are [batch, token] have no such
stride, and cost a copy on each side of every attention. With rows that are [token, batch] they need none, and the
operators between two attentions do not care, so a whole stack of blocks is reordered once.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from onnxopt.analysis.attention import feeds_attention, multiplies_activations
from onnxopt.graph import Node, Value
from onnxopt.layout import Shuffle, Step
from onnxopt.ops.crossing import Crossing, chain, past_shuffles
from onnxopt.passes.projection import Projection
from onnxopt.passes.rules import Refusal, Rewrite, Rewriter, rule
from onnxopt.passes.shuffles.region import CrossingCache, Region
from onnxopt.passes.shuffles.switch import switch
from onnxopt.symbolic import Dim, divide_exactly, product

_MOST_NODES = 4096


@rule("MatMul", enables=("gathers", "shuffles", "rows"))
def sequence_first(mix: Node, rw: Rewriter) -> Rewrite | Iterator[Rewrite]:
    """f(x) -> t⁻¹(f(t(x))), for the row-wise f around an attention and the t that orders its rows [token, batch]."""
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
    """Such as a rotary embedding, which is part of a copy anyway, and whose tables all blocks share."""
    return product(node.output.shape[:-1]) != rows and feeds_attention(node.output)
