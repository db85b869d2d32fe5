"""The Ifs and Loops that TensorRT refuses. It gives every value in them one shape, whichever path a run takes."""

from __future__ import annotations

from onnxopt.analysis.loops import Loop, Scan, State, number_in
from onnxopt.graph import Graph, Node, Value
from onnxopt.graph.dimensions import as_runtimes_see
from onnxopt.symbolic import Dim, is_resolved
from onnxopt.targets.tensorrt.limits.limits import RECURRENT
from onnxopt.targets.tensorrt.limits.sizes import computed_from, size_operands

IMAGE_RANK = 4
NO_LIMIT = (1 << 31) - 1
"""The parser ignores a limit on the trips from this number up."""
PADS_SCAN_OUTPUTS = "It may end early, and TensorRT pads its scan outputs to the limit on its trips"


def has_uneven_ranks(node: Node) -> bool:
    """Whether an If's branches are known to give some result different ranks."""
    shapes = ([value.type.shape for value in branch.outputs] for branch in node.subgraphs)
    return any(len({len(shape) for shape in both if shape is not None}) > 1 for both in zip(*shapes, strict=False))


def _differ(first: Dim, second: Dim) -> bool:
    """Whether two sizes are known to be different functions of the inputs."""
    return first != second and is_resolved(first - second)


def _size_pairs(first: Value, second: Value, graph: Graph) -> list[tuple[Dim, Dim]]:
    """The sizes of two values, axis by axis, as TensorRT sees them."""
    shapes = (as_runtimes_see(value.type.shape or (), graph) for value in (first, second))
    return list(zip(*shapes, strict=False))


def has_uneven_lengths(first: Value, second: Value, graph: Graph) -> bool:
    """Whether the branches' values for one result differ on one axis, and share a dynamic size on another."""
    if first.type.shape is None or second.type.shape is None or first.rank != second.rank:
        return False
    pairs = _size_pairs(first, second, graph)
    shares_dynamic_size = any(a == b and not isinstance(a, int) for a, b in pairs)
    return shares_dynamic_size and any(_differ(a, b) for a, b in pairs)


def _differ_in_shape(first: Value, second: Value, graph: Graph) -> bool:
    return any(_differ(a, b) for a, b in _size_pairs(first, second, graph))


def if_problem(node: Node, is_decided_on_host: bool) -> str | None:
    if len(node.subgraphs) != 2:
        return None
    results = list(zip(*(branch.outputs for branch in node.subgraphs), strict=False))
    if has_uneven_ranks(node):
        return "Its branches give results of different ranks"
    if node.graph.owner and not is_decided_on_host and any(_differ_in_shape(a, b, node.graph) for a, b in results):
        return "Its branches give results of different lengths, which TensorRT cannot wait for in a subgraph"
    if any(has_uneven_lengths(a, b, node.graph) for a, b in results):
        return "Its branches give results of different lengths, which fails if another axis has a range of sizes"
    return None


def has_limit(loop: Loop) -> bool:
    """Whether TensorRT counts the trips."""
    limit = number_in(loop.limit)
    return bool(loop.limit) and not (isinstance(limit, int) and limit >= NO_LIMIT)


def changes_shape(state: State, graph: Graph) -> bool:
    """Whether a carried value is known to have another shape after a trip than before."""
    updated = state.updated
    for before in (state.initial, state.current):
        if before.type.shape is None or updated.type.shape is None:
            continue
        if before.rank != updated.rank or _differ_in_shape(before, updated, graph):
            return True
    return False


def sized_by_trip(loop: Loop) -> list[Node]:
    """The nodes in the body that take a size, or the bounds of a Slice, from what changes from trip to trip."""
    varying = computed_from([loop.iteration, *(state.current for state in loop.states)], loop.body)
    return [node for node in loop.body.walk() if not varying.isdisjoint(size_operands(node))]


def is_padded(scan: Scan, loop: Loop) -> bool:
    """Whether the model would see the rows that TensorRT adds to a scan output, up to the limit, after an early end."""
    if loop.is_counted():
        return False
    counts = computed_from((state.final for state in loop.states), loop.node.graph)
    return not all(reader.op == "Slice" and reader.input(2) in counts for reader in scan.stacked.consumers)


def loop_problem(node: Node) -> str | None:
    if not Loop.is_well_formed(node):
        return None
    loop = Loop(node)
    if any(changes_shape(state, loop.body) for state in loop.states):
        return "A value that it carries changes its shape from trip to trip"
    if sized := sized_by_trip(loop):
        return f"A {sized[0].op} in its body takes its sizes from what changes from trip to trip"
    if loop.scans and not has_limit(loop):
        return "It has a scan output and no limit on its trips"
    if loop.iteration.uses and not has_limit(loop):
        return "It reads the number of the trip, and has no limit on its trips"
    if loop.condition.uses and not loop.entry:
        return "Its body reads a condition that it is not given"
    if any(is_padded(scan, loop) for scan in loop.scans):
        return PADS_SCAN_OUTPUTS
    return None


def resizes_after_control_flow(node: Node) -> bool:
    """Whether a Resize changes a dynamic size of something other than an image that comes from a loop or an If."""
    shape = node.input(0).type.shape or ()
    sizes = zip(shape, node.output.type.shape or (), strict=False)
    if len(shape) == IMAGE_RANK or all(isinstance(before, int) or before == after for before, after in sizes):
        return False
    seen, pending = set[Node](), [node.input(0)]
    while pending:
        producer = pending.pop().producer
        if producer is None or producer in seen or producer.op in ("Shape", "Size"):
            continue
        if producer.op in (*RECURRENT, "If", "Loop", "Scan"):
            return True
        seen.add(producer)
        pending += producer.operands()
    return False
