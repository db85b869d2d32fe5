"""A region: the connected nodes that one shuffle can be carried across, and what switching each of them costs."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from onnxopt.analysis.sizes import ExampleSizes
from onnxopt.graph import Graph, Node, Value
from onnxopt.layout import Shuffle
from onnxopt.layout.labels import Blocked
from onnxopt.layout.shuffle import spell
from onnxopt.ops.axes.description import Change
from onnxopt.ops.crossing import Crossing, as_shuffle, chain, cross
from onnxopt.passes.rules import GROWTH_BYTES
from onnxopt.passes.shuffles.mincut import FORBIDDEN, Choice

MOST_NODES = 192
MOST_READERS = 256  # a value with more, or a node with more operands, is a boundary
_PER_BYTE = 1 << 16  # bytes moved come before the number of shuffles
_QUANTIZED_KERNELS = ("Conv", "ConvTranspose", "MatMul", "Gemm")


def readers(base: Value) -> Iterator[tuple[Value, Shuffle, Node, int]]:
    """Each use of a value, or of a shuffle of it, by anything but a shuffle; and the shuffle in between."""
    pending = [(base, Shuffle.identity(base.shape))]
    while pending:
        value, total = pending.pop()
        for reader, slot in value.uses:
            shuffle = None if slot else as_shuffle(reader)
            if shuffle and chain(reader.output)[0] is base:
                pending.append((reader.output, total.then(shuffle)))
            else:
                yield value, total, reader, slot


@dataclass
class _Demand:
    """Who wants a value in one layout."""

    always: bool = False
    if_kept: list[Node] = field(default_factory=list)
    if_switched: list[Node] = field(default_factory=list)
    price: tuple[int, int] = (0, 0)
    """If the producer is kept, and if it is switched."""


class Region:
    def __init__(self, graph: Graph, start: Value, view: Shuffle) -> None:
        self.crossings: dict[Node, Crossing] = {}
        self.views = {start: view}
        self.obstacles: dict[Node, str] = {}
        queue = deque([start])
        while queue and len(self.crossings) < MOST_NODES:
            value = queue.popleft()
            ports = list(value.uses) if len(value.uses) <= MOST_READERS else []
            if (producer := value.producer) and ports:
                ports.append((producer, len(producer.inputs) + producer.outputs.index(value)))
            for node, slot in ports:
                if node.graph is graph and node not in self.crossings and not as_shuffle(node):
                    queue.extend(self._enter(node, slot, self.views[value]))

    def _enter(self, node: Node, slot: int, view: Shuffle) -> Iterator[Value]:
        try:
            if node is node.graph.sink:
                raise Blocked("an output keeps its layout")
            if len(node.inputs) + len(node.outputs) > MOST_READERS:
                raise Blocked(f"{node.op} has too many operands")
            crossing = self.crossings[node] = cross(node, slot, view)
        except Blocked as cause:
            self.obstacles[node] = str(cause)
            return
        for value, shuffle in zip((*node.inputs, *node.outputs), crossing.shuffles, strict=True):
            if shuffle and not shuffle.is_identity and not value.const and value not in self.views:
                self.views[value] = shuffle
                yield value

    def choose(self, most: Change, sizes: ExampleSizes) -> tuple[int, set[Hashable], set[Hashable]]:
        """What the best choice among the nodes that change at `most` so much gains, and its smallest and largest set."""
        nodes = {node: crossing for node, crossing in self.crossings.items() if crossing.change <= most}
        choice, bases = Choice(), {}
        for node, crossing in nodes.items():
            for value, shuffle in zip((*node.inputs, *node.outputs), crossing.shuffles, strict=True):
                if shuffle is None:
                    continue
                if not value.const:
                    bases[chain(value)[0]] = None
                    _keep_quantized(choice, nodes, node, value, shuffle)
                elif value.const.nbytes > GROWTH_BYTES and not shuffle.is_identity and not _all_read(nodes, value):
                    choice.if_any_switched([node], FORBIDDEN)
        for base in bases:
            _price_value(choice, nodes, base, sizes.bytes(base) * _PER_BYTE)
        cost, fewest, all_of_them = choice.solve(nodes)
        return choice.cost_of_keeping - cost, fewest, all_of_them


def _all_read(nodes: dict[Node, Crossing], value: Value) -> bool:
    return len(value.uses) <= MOST_READERS and all(reader in nodes for reader, _ in value.uses)


def _keep_quantized(choice: Choice, nodes: dict[Node, Crossing], node: Node, value: Value, view: Shuffle) -> None:
    """No shuffle may come between a quantizer and its dequantizer, or between those and a quantized kernel."""
    if view.is_identity or not (producer := value.producer):
        return
    for reader in value.consumers[:MOST_READERS] if producer is node else [node]:
        dequantizes = producer.op == "DequantizeLinear" and reader.op in _QUANTIZED_KERNELS
        quantizes = reader.op == "QuantizeLinear" and producer.op in _QUANTIZED_KERNELS
        if dequantizes or quantizes or (producer.op, reader.op) == ("QuantizeLinear", "DequantizeLinear"):
            if (partner := reader if producer is node else producer) in nodes:
                choice.if_any_switched([node], FORBIDDEN, while_kept=partner)
            else:
                choice.if_any_switched([node], FORBIDDEN)


def supplied(crossing: Crossing, value: Value) -> Shuffle | None:
    """How a switched node gives one of its results."""
    assert value.producer
    return crossing.shuffles[len(value.producer.inputs) + value.producer.outputs.index(value)]


def _price_value(choice: Choice, nodes: dict[Node, Crossing], base: Value, per_copy: int) -> None:
    """The shuffles between a value's producer and its readers. Readers that want the same order share one copy."""
    producer = base.producer
    given = supplied(nodes[producer], base) if producer in nodes else None
    demands: defaultdict[Hashable, _Demand] = defaultdict(_Demand)

    def demand(layout: Shuffle) -> list[_Demand]:
        routes = (layout, given.inverse().then(layout) if given else layout)
        order, shape = demands[layout.steps], demands[layout]
        order.price = (len(routes[0].steps) * (per_copy + 1), len(routes[1].steps) * (per_copy + 1))
        shape.price = (len(spell(routes[0])) - len(routes[0].steps), len(spell(routes[1])) - len(routes[1].steps))
        return [order, shape]

    if len(base.uses) > MOST_READERS:
        uses = [(base, Shuffle.identity(base.shape), n, s) for n in nodes for s, v in enumerate(n.inputs) if v is base]
        for term in demand(Shuffle.identity(base.shape)):
            term.always = True
    else:
        uses = list(readers(base))
    for _, layout, reader, slot in uses:
        view = nodes[reader].shuffles[slot] if reader in nodes else None
        for term in demand(layout):
            term.always |= view is None
            term.if_kept.append(reader)
        for term in demand(layout.then(view)) if view else ():
            term.if_switched.append(reader)
    for term in demands.values():
        _add_term(choice, term, producer)


def _add_term(choice: Choice, term: _Demand, producer: Node | None) -> None:
    """A cut cannot say "both are kept" or "both are switched", so those cases are charged to the producer alone."""
    kept, switched = term.price
    common = min(kept, switched)
    if term.always or {*term.if_kept} & {*term.if_switched}:
        choice.if_any_kept([producer], kept - common)
        choice.if_any_switched([producer], switched - common)
        return
    choice.if_any_kept(term.if_kept, common)
    choice.if_any_switched(term.if_switched, common)
    choice.if_any_kept(term.if_kept, switched - common, while_switched=producer)
    choice.if_any_switched(term.if_switched, kept - common, while_kept=producer)
    if term.if_kept:
        choice.if_any_kept([producer], kept - common)
    if term.if_switched:
        choice.if_any_switched([producer], switched - common)
