"""Takes a few outlier neurons out of a feed-forward block, so that the others can have a fine step.

In a trained transformer, a handful of hidden neurons fire ten to a thousand times as high as the rest, on a few tokens.
They would set the step of the whole hidden activation, and their own errors reach the output magnified. But a block is
a sum over its neurons, so for any set S of them

    f(x @ U) @ D = f(x @ U[:, not S]) @ D[not S] + f(x @ U[:, S]) @ D[S]

The first term is quantized, and the second is so narrow that it can stay in floats. A gated block has two such U.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from onnxopt.analysis import walks
from onnxopt.graph import Array, Builder, Node, Value
from onnxopt.ops import maps_elements
from onnxopt.passes.projection import Projection
from onnxopt.precision.quantization.forms import Observations, Quantizer, Writer
from onnxopt.precision.quantization.sites import Site, stored
from onnxopt.precision.quantization.statistics import Statistics

REASON = "it computes a block's few outlier neurons"
_OUTLIERS = 16  # a narrower product takes as long
_LEAST_NEURONS = 32 * _OUTLIERS
_LEAST_RATIO = 2.5  # of the highest peak to the highest that is left
_LEAST_ROWS = 32  # with fewer, more nodes cost more than a step for each row does


class Block(NamedTuple):
    ups: Mapping[Node, Projection]
    """The products that give the hidden neurons."""
    hidden: list[Node]
    """Those, and the nodes from there to `down`, in order."""
    down: Site


def find_blocks(quantizer: Quantizer) -> list[Block]:
    """Those whose weights and hidden activations nothing else reads."""
    products = [site for site in quantizer.sites if site.is_product and not site.is_pixel]
    private = [site for site in products if all(weight.readers == 1 for weight in site.weights)]
    ups = {projection.node: projection for site in private for projection in site.projections}
    blocks = (_block_ending_at(site, ups, quantizer) for site in private if len(site.heads) == 1)
    return list(filter(None, blocks))


def _block_ending_at(down: Site, products: Mapping[Node, Projection], quantizer: Quantizer) -> Block | None:
    if down.projections[0].channels < _LEAST_NEURONS:
        return None

    def activations(value: Value) -> list[Value]:
        node = value.producer
        return [] if node is None or node in products else [each for each in node.inputs if not each.const]

    nodes = set()
    for value in walks.reachable([down.x], activations):
        node = value.producer
        if node is None or node.graph is not down.graph or node in quantizer.kept or value.type != down.x.type:
            return None
        if node not in products and not all(each.const or maps_elements(node, each) for each in node.inputs):
            return None
        nodes.add(node)
    if any(reader not in nodes and reader not in down.heads for node in nodes for reader in walks.readers(node)):
        return None
    hidden = [node for node in down.graph.sorted() if node in nodes]
    return Block({node: products[node] for node in hidden if node in products}, hidden, down)


def split_blocks(quantizer: Quantizer, blocks: list[Block], seen: Observations) -> list[Node]:
    """Split those with outliers, which makes the quantizer void. Returns the products that are to stay in floats."""
    writer = Writer(quantizer.model, {})
    narrow: list[Node] = []
    for block in blocks:
        is_outlier = _outliers(quantizer.statistics(block.down, seen))
        if is_outlier.any():
            narrow += _split(writer, block, is_outlier)
    writer.finish()
    quantizer.model.graph.journal.edits.clear()
    return narrow


def _outliers(seen: Statistics) -> Array:
    """A mask of the neurons with the highest peaks, or of none if they do not stand out."""
    is_outlier = np.zeros(seen.width, bool)
    if seen.is_usable and seen.rows >= _LEAST_ROWS:
        peaks = seen.peaks.max(0)
        order = np.argsort(-peaks, kind="stable")
        is_outlier[order[:_OUTLIERS]] = peaks[order[0]] > _LEAST_RATIO * peaks[order[_OUTLIERS]]
    return is_outlier


def _split(writer: Writer, block: Block, is_outlier: Array) -> Iterator[Node]:
    (down,), (result,) = block.down.projections, block.down.results
    usual, rare = (_hidden_copy(writer, block, mask) for mask in (~is_outlier, is_outlier))
    with writer.at(down.node):
        main = writer.like(down.node, usual[down.x], _inputs_of(writer, down, ~is_outlier)).output
        if (addition := result.producer) and addition is not down.node:
            operands = [main if each is down.node.output else each for each in addition.inputs]
            main = writer.like(addition, *operands).output
        side = writer.node(down.node.op, [rare[down.x], _inputs_of(writer, down, is_outlier)], 1, down.node.attrs)
        writer.replacements[result] = writer.op("Add", main, side.output)
    yield side
    yield from filter(None, (rare[node.output].producer for node in block.ups))


def _hidden_copy(writer: Writer, block: Block, is_kept: Array) -> dict[Value, Value]:
    """Each hidden value of the block, for only some of the neurons."""
    copies: dict[Value, Value] = {}
    for node in block.hidden:
        if up := block.ups.get(node):
            weight = up.derive(lambda matrices: matrices[is_kept], filters=int(is_kept.sum())).weight
            inputs = [up.x, writer.constant(weight), *(_part(writer, bias, is_kept) for bias in node.inputs[2:])]
        else:
            inputs = [copies.get(value) or _part(writer, value, is_kept) for value in node.inputs]
        with writer.at(node):
            copies[node.output] = writer.like(node, *inputs).output
    return copies


def _inputs_of(builder: Builder, projection: Projection, is_kept: Array) -> Value:
    """A product's weights for only some of its inputs."""
    part = projection.derive(lambda matrices: matrices[:, is_kept], channels=int(is_kept.sum()))
    return builder.constant(part.weight)


def _part(builder: Builder, value: Value, is_kept: Array) -> Value:
    """A constant for only some of the neurons. One that broadcasts over them stays as it is."""
    tensor = stored(value)
    if tensor is None or tensor.shape[-1:] != is_kept.shape:
        return value
    return builder.constant(tensor.array()[..., is_kept])
