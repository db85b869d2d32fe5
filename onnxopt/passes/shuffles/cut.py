"""Which of a region's nodes to switch, so that the shuffles left in and around it copy least.

A shuffle is needed wherever a value is made in one layout and read in another. So each value adds costs of the form
"pay this if any of these nodes is kept" or "... is switched", and a minimum cut finds their least sum. Take

    a = Relu(Transpose(x))    b = Add(a, y)    c = Transpose(b)

with the view that undoes the first transpose:

    x    pay for a transpose if the Relu is kept
    a    pay if the Relu and the Add differ
    y    pay if the Add is switched
    b    pay if the Add is kept

Keeping both nodes costs x and b, and switching only the Relu a and b. Switching both costs just y, which wins.
Readers that want a value in the same order share one copy, which is why a cost is for *any* of several nodes.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from onnxopt.analysis.example_sizes import ExampleSizes
from onnxopt.graph import Node, Value
from onnxopt.layout import Shuffle
from onnxopt.layout.shuffle import decompose
from onnxopt.ops.crossing import Crossing, chain
from onnxopt.passes.rules import GROWTH_BYTES
from onnxopt.passes.shuffles.mincut import FORBIDDEN, Choice
from onnxopt.passes.shuffles.region import MOST_READERS, Use, port_of_result, uses_past_shuffles

_PER_BYTE = 1 << 16  # a shuffle's node costs 1, so bytes moved come before the number of shuffles
_QUANTIZED_KERNELS = ("Conv", "ConvTranspose", "MatMul", "Gemm")


class Cut(NamedTuple):
    gain: int
    """Over keeping every node."""
    fewest: frozenset[Hashable]
    """The smallest set of nodes whose switching gains that much."""
    most: frozenset[Hashable]

    @property
    def saved_bytes(self) -> int:
        return round(self.gain / _PER_BYTE)


def best_cut(nodes: dict[Node, Crossing], sizes: ExampleSizes) -> Cut:
    """The best choice among these nodes, while all others are kept."""
    choice = Choice()
    bases: dict[Value, None] = {}  # the values at the top of the shuffles that lead to the nodes
    for node, crossing in nodes.items():
        for value, view in zip((*node.inputs, *node.outputs), crossing.shuffles, strict=True):
            if view is None:
                continue
            if not value.const:
                bases[chain(value)[0]] = None
                _keep_quantized_groups(choice, nodes, node, value, view)
            elif _would_be_copied(nodes, value, view):
                choice.if_any_switched([node], FORBIDDEN)
    for base in bases:
        for demand in _demands(nodes, base, sizes.bytes(base) * _PER_BYTE + 1):
            _charge(choice, demand, base.producer)
    cost, fewest, most = choice.solve(nodes)
    return Cut(choice.cost_of_keeping - cost, frozenset(fewest), frozenset(most))


def _would_be_copied(nodes: dict[Node, Crossing], constant: Value, view: Shuffle) -> bool:
    """Whether a large constant would be stored in two layouts, because it has a reader outside the region."""
    if not constant.const or constant.const.nbytes <= GROWTH_BYTES or view.is_identity:
        return False
    return len(constant.uses) > MOST_READERS or any(reader not in nodes for reader, _ in constant.uses)


def _keep_quantized_groups(
    choice: Choice, nodes: dict[Node, Crossing], node: Node, value: Value, view: Shuffle
) -> None:
    """A node may not switch without the partner that is at the other end of a quantized edge."""
    producer = value.producer
    if view.is_identity or not producer:
        return
    if producer is node:
        readers = (reader for reader, _ in itertools.islice(value.uses, MOST_READERS))
        partners = [reader for reader in readers if _is_quantized_edge(node, reader)]
    else:
        partners = [producer] if _is_quantized_edge(producer, node) else []
    for partner in partners:
        if partner in nodes:
            choice.if_any_switched([node], FORBIDDEN, while_kept=partner)
        else:
            choice.if_any_switched([node], FORBIDDEN)


def _is_quantized_edge(producer: Node, reader: Node) -> bool:
    """No shuffle may come between a quantizer and its dequantizer, or between those and a quantized kernel."""
    if producer.op == "DequantizeLinear":
        return reader.op in _QUANTIZED_KERNELS
    if producer.op == "QuantizeLinear":
        return reader.op == "DequantizeLinear"
    return reader.op == "QuantizeLinear" and producer.op in _QUANTIZED_KERNELS


class _Price(NamedTuple):
    """Of getting a value into some layout, by what becomes of its producer."""

    kept: int
    switched: int


@dataclass
class _Demand:
    """Who wants a value in one layout."""

    price: _Price
    is_certain: bool = False
    """Whether a reader that has no choice wants it."""
    if_kept: list[Node] = field(default_factory=list)
    """The readers that want it if they are kept."""
    if_switched: list[Node] = field(default_factory=list)


def _demands(nodes: dict[Node, Crossing], base: Value, per_transpose: int) -> list[_Demand]:
    """The layouts in which a value may be read.

    There is one demand for each order of the elements, which pays for the transposes, and one for each shape in that
    order, which pays for the reshapes.
    """
    producer = base.producer
    supplied = nodes[producer].shuffles[port_of_result(producer, base)] if producer and producer in nodes else None
    demands: dict[Hashable, _Demand] = {}

    def demands_for(layout: Shuffle) -> list[_Demand]:
        transposes, reshapes = _moves_to(layout, supplied)
        found = []
        if any(transposes):
            if layout.steps not in demands:
                price = _Price(transposes.kept * per_transpose, transposes.switched * per_transpose)
                demands[layout.steps] = _Demand(price)
            found.append(demands[layout.steps])
        if any(reshapes):
            if layout not in demands:
                demands[layout] = _Demand(reshapes)
            found.append(demands[layout])
        return found

    if len(base.uses) > MOST_READERS:  # only the region's own are looked at, and the others want it as it is
        as_it_is = Shuffle.identity(base.shape)
        uses = [Use(base, as_it_is, node, slot) for node in nodes for slot, v in enumerate(node.inputs) if v is base]
        for demand in demands_for(as_it_is):
            demand.is_certain = True
    else:
        uses = list(uses_past_shuffles(base))
    for _, layout, reader, slot in uses:
        view = nodes[reader].shuffles[slot] if reader in nodes else None
        for demand in demands_for(layout):
            demand.is_certain |= view is None
            demand.if_kept.append(reader)
        if view:
            for demand in demands_for(layout.then(view)):
                demand.if_switched.append(reader)
    return list(demands.values())


@functools.lru_cache(maxsize=1 << 12)
def _moves_to(layout: Shuffle, supplied: Shuffle | None) -> tuple[_Price, _Price]:
    """How many transposes, and how many reshapes, lead to a layout. A switched producer gives the `supplied` one."""
    from_switched = supplied.inverse().then(layout) if supplied else layout
    transposes = _Price(len(layout.steps), len(from_switched.steps))
    reshapes = _Price(len(decompose(layout)) - transposes.kept, len(decompose(from_switched)) - transposes.switched)
    return transposes, reshapes


def _charge(choice: Choice, demand: _Demand, producer: Node | None) -> None:
    """Add a demand's costs: what it takes whatever the producer does, and what the producer's choice adds to that.

    A cut cannot say "both are kept" or "both are switched", so those cases are charged to the producer alone.
    """
    common = min(demand.price)
    extra = _Price(demand.price.kept - common, demand.price.switched - common)
    is_wanted_either_way = demand.is_certain or not set(demand.if_kept).isdisjoint(demand.if_switched)
    if is_wanted_either_way:
        choice.if_any_kept([producer], extra.kept)
        choice.if_any_switched([producer], extra.switched)
        return
    choice.if_any_kept(demand.if_kept, common)
    choice.if_any_switched(demand.if_switched, common)
    choice.if_any_kept(demand.if_kept, extra.switched, while_switched=producer)
    choice.if_any_switched(demand.if_switched, extra.kept, while_kept=producer)
    if demand.if_kept:
        choice.if_any_kept([producer], extra.kept)
    if demand.if_switched:
        choice.if_any_switched([producer], extra.switched)
