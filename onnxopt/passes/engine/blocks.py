"""The surroundings of an open rewrite as two small models, one from before it and one from after, to be timed.

A runtime fuses a node with its neighbours, and keeps a layout from one kernel to the next. So a block reaches from the
changed nodes through the light ones around them, up to the nearest product or convolution on each side:

    Conv -> Relu -> [ Conv ] -> Add -> Relu -> Conv                       before
    Conv -> Relu -> [ Gather -> MatMul -> Transpose ] -> Add -> Relu -> Conv      after
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import onnx
from onnx import helper

from onnxopt.analysis.cost.work import Kind, kind
from onnxopt.analysis.example_sizes import ExampleSizes
from onnxopt.graph import ABSENT, Graph, Journal, Model, Node, Value
from onnxopt.passes.invariants import Change
from onnxopt.symbolic import Dim

_REACH = 3  # nodes
_MANY = 8  # readers of one value, which would draw in much of the model
_HEAVY = (Kind.PRODUCT, Kind.CONV)
Wiring: TypeAlias = Mapping[Node, Sequence[Value]]
"""Some nodes, each with its operands."""


class Example(NamedTuple):
    """What an input of a block is like at the example sizes."""

    dtype: int
    shape: tuple[int, ...]
    elements: tuple[int, ...] | None
    """Those of a tensor that holds sizes."""


@dataclass(frozen=True)
class Block:
    before: Model
    after: Model
    inputs: Mapping[str, Example]
    """Both take all of them."""


def block_around(model: Model, mark: int, sizes: ExampleSizes) -> Block | None:
    """For the edits since the mark. None if they involve control flow, or a value whose type is not known."""
    change, former = Change.since(model.graph.journal, mark), _former_operands(model.graph.journal, mark)
    if any(node.subgraphs for node in (*change.added, *change.removed)):
        return None
    context = _context(change.added, [node for node in former if node.alive])
    after = {node: node.inputs for node in (*context, *change.added)}
    before = {node: former.get(node, node.inputs) for node in (*context, *change.removed)}
    sources = {value: None for wiring in (before, after) for value in _sources(wiring)}
    if any(value.type.shape is None or not value.dtype for value in sources):
        return None
    names = {value: f"input{index}" for index, value in enumerate(sources)}
    read_outside = {
        value for node, operands in former.items() if node.alive and node not in after for value in operands
    }

    def results(wiring: Wiring, also: Collection[Value] = ()) -> list[Value]:
        values = (value for node in wiring for value in node.outputs)
        return [value for value in values if value in also or _is_read_outside(value, after)]

    return Block(
        before=_copy(model, before, names, results(before, read_outside)),
        after=_copy(model, after, names, results(after)),
        inputs={name: _example(value, sizes) for value, name in names.items()},
    )


def _former_operands(journal: Journal, mark: int) -> dict[Node, list[Value]]:
    """Of the nodes that were there before, and have been rewired."""
    edits = journal.edits[mark:]
    made = {node for node, slot, _ in edits if slot == Journal.ADDED}
    former: dict[Node, list[Value]] = {}
    for node, slot, old in reversed(edits):
        if slot >= 0 and node not in made:
            former.setdefault(node, list(node.inputs))[slot] = old
    return former


def _context(added: Sequence[Node], rewired: Sequence[Node]) -> list[Node]:
    """The unchanged nodes around, and those that compute their constant operands."""
    found = dict.fromkeys(added)
    frontier = [*rewired, *(other for node in added for other in _neighbours(node))]
    for _ in range(_REACH):
        fresh = [node for node in dict.fromkeys(frontier) if node not in found and _can_join(node)]
        found.update(dict.fromkeys(fresh))
        frontier = [other for node in fresh if kind(node) not in _HEAVY for other in _neighbours(node)]
    for node in list(found):
        for value in node.inputs:
            found.update(dict.fromkeys(_derivation(value, _REACH) or ()))
    return list(found)[len(added) :]


def _neighbours(node: Node) -> Iterator[Node]:
    yield from (value.producer for value in node.inputs if value.producer)
    yield from (reader for value in node.outputs if len(value.uses) <= _MANY for reader in value.consumers)


def _can_join(node: Node) -> bool:
    return node.alive and not node.subgraphs and kind(node) is not Kind.SHAPE


def _derivation(value: Value, depth: int) -> list[Node] | None:
    """The nodes that compute a value from constants alone, if it is such a one."""
    if value.const or not value:
        return []
    if not value.producer or value.producer.subgraphs or not depth:
        return None
    parts = [_derivation(operand, depth - 1) for operand in value.producer.inputs]
    return None if None in parts else [value.producer, *(node for part in parts for node in part or ())]


def _sources(wiring: Wiring) -> Iterator[Value]:
    read = (value for operands in wiring.values() for value in operands)
    return (value for value in read if value and not value.const and value.producer not in wiring)


def _is_read_outside(value: Value, inside: Collection[Node]) -> bool:
    return any(reader not in inside and reader.op != "Shape" for reader in value.consumers)


def _example(value: Value, sizes: ExampleSizes) -> Example:
    data = value.type.data
    elements = None if data is None else tuple(0 if dim is None else sizes.dim(dim) for dim in data)
    return Example(value.dtype, tuple(map(sizes.dim, value.shape)), elements)


def _copy(model: Model, wiring: Wiring, inputs: Mapping[Value, str], results: Sequence[Value]) -> Model:
    """Dynamic dimensions stay so, since a runtime fuses more where all are fixed."""
    graph, symbols = Graph(Journal()), dict[Dim, str]()
    copies = {value: Value() for node in wiring for value in node.outputs}
    for value, name in inputs.items():
        shape = [dim if isinstance(dim, int) else symbols.setdefault(dim, f"d{len(symbols)}") for dim in value.shape]
        graph.inputs.append(declared := Value(name))
        declared.info = helper.make_tensor_value_info(name, value.dtype, shape)
        copies.setdefault(value, declared)
    for node, operands in wiring.items():
        copies.update((value, Value(const=value.const)) for value in operands if value.const and value not in copies)
        own_operands = [copies[value] if value else ABSENT for value in operands]
        graph.add(copy := Node(graph, node.op, own_operands, [copies[value] for value in node.outputs], node.attrs))
        copy.origin = node.origin
    infos = [onnx.ValueInfoProto(name=f"output{index}") for index in range(len(results))]
    graph.set_outputs([copies[value] for value in results], infos)
    graph.journal.edits.clear()
    return Model(graph, model.shell)
