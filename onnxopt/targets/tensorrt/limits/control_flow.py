"""The table's conditions on Ifs and Loops. TensorRT gives every value in them one shape, whichever path a run takes."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from onnxopt.analysis.availability import tensors_of
from onnxopt.analysis.loops import Loop, number_in
from onnxopt.graph import Graph, Node, Value, enclosing
from onnxopt.graph.dimensions import as_runtimes_see
from onnxopt.symbolic import Dim, is_resolved
from onnxopt.targets.tensorrt.limits.forms import HALVES
from onnxopt.targets.tensorrt.limits.size_origins import computed_from, size_operands, upstream

T = TypeVar("T")
RECURRENT = ("LSTM", "GRU", "RNN")
IMAGE_RANK = 4
NO_LIMIT = (1 << 31) - 1
"""The parser ignores a limit on the trips from this number up."""


def is_inside_if(node: Node) -> bool:
    return any(outer.op == "If" for outer in enclosing(node))


def is_half_in_fp32_scan(node: Node) -> bool:
    scans = (outer for outer in enclosing(node) if outer.op == "Scan")
    return any(not _has_halves(scan) for scan in scans) and _has_halves(node)


def _has_halves(node: Node) -> bool:
    return any(value.dtype in HALVES for value in tensors_of(node))


def _size_pairs(first: Value, second: Value, graph: Graph) -> list[tuple[Dim, Dim]]:
    """The sizes of two values, axis by axis, as TensorRT sees them."""
    shapes = (as_runtimes_see(value.type.shape or (), graph) for value in (first, second))
    return list(zip(*shapes, strict=False))


def _differ_in_size(first: Value, second: Value, graph: Graph) -> bool:
    """Whether on some axis their sizes are known to be different functions of the inputs."""
    return any(a != b and is_resolved(a - b) for a, b in _size_pairs(first, second, graph))


def _branch_results(node: Node) -> list[tuple[Value, Value, Value]]:
    """Each result of an If with its value in the two branches, where the ranks of both are known."""
    if len(node.subgraphs) != 2:
        return []
    triples = zip(node.outputs, node.subgraphs[0].outputs, node.subgraphs[1].outputs, strict=False)
    return [(result, a, b) for result, a, b in triples if a.type.shape is not None and b.type.shape is not None]


def has_uneven_ranks(node: Node) -> bool:
    return any(a.rank != b.rank for _, a, b in _branch_results(node))


def has_uneven_shapes(node: Node) -> bool:
    return any(_differ_in_size(a, b, node.graph) for _, a, b in _branch_results(node))


def results_of_uneven_length(node: Node) -> list[Value]:
    """The results of an If whose branches differ on one axis, and share a dynamic size on another."""
    found = []
    for result, first, second in _branch_results(node):
        sizes = _size_pairs(first, second, node.graph)
        shares_dynamic_size = any(a == b and not isinstance(a, int) for a, b in sizes)
        if first.rank == second.rank and shares_dynamic_size and _differ_in_size(first, second, node.graph):
            found.append(result)
    return found


def _on_loops(condition: Callable[[Loop], T]) -> Callable[[Node], T | None]:
    """Make a condition on a Loop into one on its node. It does not hold for a malformed Loop."""
    return lambda node: condition(Loop(node)) if Loop.is_well_formed(node) else None


def has_limit(loop: Loop) -> bool:
    """Whether TensorRT counts the trips."""
    limit = number_in(loop.limit)
    return bool(loop.limit) and not (isinstance(limit, int) and limit >= NO_LIMIT)


@_on_loops
def changes_a_shape(loop: Loop) -> bool:
    """Whether a carried value is known to have another shape after a trip than before."""
    pairs = ((before, state.updated) for state in loop.states for before in (state.initial, state.current))
    known = ((a, b) for a, b in pairs if a.type.shape is not None and b.type.shape is not None)
    return any(a.rank != b.rank or _differ_in_size(a, b, loop.body) for a, b in known)


@_on_loops
def op_sized_by_trip(loop: Loop) -> str | None:
    """The first operator in the body that takes a size, or the bounds of a Slice, from what changes between trips."""
    varying = computed_from([loop.iteration, *(state.current for state in loop.states)], loop.body)
    return next((node.op for node in loop.body.walk() if not varying.isdisjoint(size_operands(node))), None)


@_on_loops
def scans_without_limit(loop: Loop) -> bool:
    return bool(loop.scans) and not has_limit(loop)


@_on_loops
def reads_uncounted_trip(loop: Loop) -> bool:
    return bool(loop.iteration.uses) and not has_limit(loop)


@_on_loops
def reads_missing_condition(loop: Loop) -> bool:
    return bool(loop.condition.uses) and not loop.entry


@_on_loops
def padded_outputs(loop: Loop) -> list[Value]:
    """The scan outputs in which the model would see the rows that TensorRT adds after an early end."""
    if not loop.scans or not has_limit(loop) or loop.is_counted():
        return []
    counts = computed_from((state.final for state in loop.states), loop.node.graph)

    def is_trimmed(output: Value) -> bool:
        return all(reader.op == "Slice" and reader.input(2) in counts for reader in output.consumers)

    return [scan.stacked for scan in loop.scans if not is_trimmed(scan.stacked)]


def resizes_after_control_flow(resize: Node) -> bool:
    """Whether a Resize changes a dynamic size of something other than an image that comes from a loop or an If."""
    shape = resize.input(0).type.shape or ()
    sizes = zip(shape, resize.output.type.shape or (), strict=False)
    if len(shape) == IMAGE_RANK or all(isinstance(before, int) or before == after for before, after in sizes):
        return False
    sources = (value.producer for value in upstream(resize.input(0)))
    return any(node and node.op in (*RECURRENT, "If", "Loop", "Scan") for node in sources)
