"""Loops in which a shape changes from trip to trip. TensorRT compiles the body once, for one set of shapes."""

from __future__ import annotations

from collections.abc import Sequence

from onnx import TensorProto, TypeProto

from onnxopt.analysis.loops import Loop, State, number_in, past_identities
from onnxopt.graph import Node, NotConstant, Value, parameter
from onnxopt.ops import axis_of
from onnxopt.ops.table import is_pure
from onnxopt.passes.rules import Refusal, Rewrite, Rewriter, rule
from onnxopt.passes.subgraphs import Subgraph
from onnxopt.symbolic import less_equal
from onnxopt.targets.tensorrt.legalize.subgraphs import BRANCHES, LoopDraft, inline, loop_at, read_results
from onnxopt.targets.tensorrt.legalize.tensors import (
    as_scalar,
    computed_outside,
    concatenated,
    first_rows,
    flattened,
    well_shaped,
)
from onnxopt.targets.tensorrt.limits.control_flow import op_sized_by_trip

MAX_TRIPS = 256
MAX_NODES = 8192


@rule("Loop")
def hoist_invariants(node: Node, rw: Rewriter) -> Rewrite:
    """A carried value that every trip hands on unchanged -> its initial value, read from outside."""
    loop = loop_at(node)
    invariants = [state for state in loop.states if past_identities(state.updated) is state.current]
    if not invariants:
        return Refusal("every carried value changes")
    results = {state.final: state.initial for state in invariants}
    if others := [value for value in read_results(node) if value not in results]:
        results |= LoopDraft(rw, loop, {state.current: state.initial for state in invariants}).emit(others)
    return results


def _appending(state: State) -> Node | None:
    """The Concat by which each trip adds to the end of a carried value that the body does not otherwise read."""
    concat = state.updated.made_by("Concat")
    if concat and state.current.sole_consumer is concat and state.updated.sole_consumer:
        return concat if concat.inputs[0] is state.current and len(concat.inputs) > 1 else None
    return None


@rule("Loop")
def scan_appended(node: Node, rw: Rewriter) -> Rewrite:
    """s = concat(s, y) in each trip -> concat(s, all y) after the loop, when nothing else in the body reads s."""
    loop = loop_at(node)
    for state in loop.states:
        if state.final.uses and (concat := _appending(state)):
            axis, draft = axis_of(concat), LoopDraft(rw, loop)
            with draft.building():
                piece = rw.op("Concat", *map(draft.copy_of, concat.inputs[1:]), axis=axis)
            scan = draft.scan(piece)
            results = draft.emit([scan, *(value for value in read_results(node) if value is not state.final)])
            stack = well_shaped(rw, results.pop(scan), piece.shape, node.operands())
            return results | {state.final: rw.op("Concat", state.initial, concatenated(rw, stack, axis), axis=axis)}
    return Refusal("no carried value is only appended to")


@rule("Slice")
def gather_window(node: Node, rw: Rewriter) -> Rewrite:
    """x[a : a + n] -> Gather(x, a + [0 .. n)), when a moves with the trips and the window always lies within x."""
    owner = node.graph.owner
    if not owner or owner.op != "Loop" or len(node.inputs) < 3:
        return Refusal("it is not in the body of a Loop")
    loop, (x, starts, ends) = loop_at(owner), node.inputs[:3]
    start, end, limit = loop.induction(starts), loop.induction(ends), number_in(loop.limit)
    if not start or not end or not start.step or limit is None or parameter(node, "steps", (1,)) != (1,):
        return Refusal("it is no window that moves by a fixed step")
    (axis,), width = parameter(node, "axes", (0,)), end.start - start.start
    if start.step != end.step or not isinstance(width, int) or width < 1:
        return Refusal("its width is not fixed")
    lowest, highest = (0, limit - 1) if start.step > 0 else (limit - 1, 0)
    if not less_equal(0, start.at(lowest)) or not less_equal(end.at(highest), x.shape[axis]):
        return Refusal("the window may reach past an end of the axis")
    first = rw.op("Cast", flattened(rw, starts), to=TensorProto.INT64)
    return rw.op("Gather", x, rw.op("Add", first, rw.ints(range(width))), axis=axis)


def _keeps_shape(state: State) -> bool:
    return not state.initial.type.container and state.current.type.shape == state.initial.type.shape


def _trip(rw: Rewriter, loop: Loop, number: int, state: Sequence[Value]) -> list[Value]:
    """One trip's nodes. Gives the condition, the state, and one row of each scan output."""
    iteration = rw.ints([number] if loop.iteration.type.shape == (1,) else number)
    goes_on, *results = inline(rw, loop.body, [iteration, rw.scalar(True, TensorProto.BOOL), *state])
    updated, elements = results[: len(state)], results[len(state) :]
    return [as_scalar(rw, goes_on), *updated, *(rw.op("Unsqueeze", element, axes=[0]) for element in elements)]


def _every_trip(rw: Rewriter, loop: Loop, trips: int) -> list[Value]:
    state = [state.initial for state in loop.states]
    rows = []
    for number in range(trips):
        _, *results = _trip(rw, loop, number, state)
        state = results[: len(state)]
        rows.append(results[len(state) :])
    return [*state, *(rw.op("Concat", *column, axis=0) for column in zip(*rows, strict=True))]


def _padded_like(rw: Rewriter, x: Value, model: Value, outside: Sequence[Value]) -> Value:
    if x.shape == model.shape:
        return x
    growth = [after - before for before, after in zip(x.shape, model.shape, strict=False)]
    if x.rank != model.rank or not all(less_equal(0, size) for size in growth):
        raise NotConstant("a carried value may shrink")
    return rw.op("Pad", x, computed_outside(rw, [0] * x.rank + growth, outside))


def _guarded_trip(rw: Rewriter, loop: Loop, number: int, condition: Value, state: Sequence[Value]) -> list[Value]:
    """A trip in an If. The other branch gives the same shapes: the state with padding, and elements of zeros."""
    taken, skipped, outside = Subgraph(rw), Subgraph(rw), [*loop.node.operands(), *state]
    with taken.building():
        results = _trip(rw, loop, number, state)
    updated, elements = results[1 : 1 + len(state)], results[1 + len(state) :]
    with skipped.building():
        padded = [_padded_like(rw, old, new, outside) for old, new in zip(state, updated, strict=True)]
        zeros = [rw.op("Expand", rw.scalar(0, e.dtype), computed_outside(rw, e.shape, outside)) for e in elements]
    branches = taken.finish(results), skipped.finish([rw.scalar(False, TensorProto.BOOL), *padded, *zeros])
    guarded = rw.node("If", [condition], len(results), dict(zip(BRANCHES, branches, strict=True))).outputs
    for value, result in zip(guarded, results, strict=True):
        rw.shapes.refine(value, result.type._replace(data=None))
    return list(guarded)


def _cut_to_trips(rw: Rewriter, history: Sequence[Value], made: Value) -> Value:
    """A state as it was after the trips that were `made`. `history` has it before each trip and after the last."""
    last = history[-1]
    axes = [axis for axis in range(last.rank) if last.shape[axis] != history[0].shape[axis]]
    if not axes:
        return last
    sizes = (computed_outside(rw, [value.shape[axis] for axis in axes], [value]) for value in history)
    table = rw.op("Concat", *(rw.op("Unsqueeze", row, axes=[0]) for row in sizes), axis=0)
    return rw.op("Slice", last, starts=[0] * len(axes), ends=rw.op("Gather", table, made, axis=0), axes=axes)


def _trips_while_true(rw: Rewriter, loop: Loop, trips: int) -> list[Value]:
    """Every trip gives the shapes that it would if it ran, so that only the results have sizes that depend on data."""
    history = [[state.initial for state in loop.states]]
    rows, conditions = [], []
    condition = as_scalar(rw, loop.entry) if loop.entry else rw.scalar(True, TensorProto.BOOL)
    for number in range(trips):
        conditions.append(rw.op("Unsqueeze", rw.op("Cast", condition, to=TensorProto.INT64), axes=[0]))
        condition, *results = _guarded_trip(rw, loop, number, condition, history[-1])
        history.append(results[: len(loop.states)])
        rows.append(results[len(loop.states) :])
    # TensorRT would try to work a plain sum out on the host, and fail at the Ifs. It leaves a CumSum to the GPU.
    made = rw.op("Gather", rw.op("CumSum", rw.op("Concat", *conditions, axis=0), rw.ints(0)), rw.ints(trips - 1))
    states = [_cut_to_trips(rw, values, made) for values in zip(*history, strict=True)]
    return [*states, *(first_rows(rw, rw.op("Concat", *column, axis=0), made) for column in zip(*rows, strict=True))]


@rule("Loop")
def unroll_loop(node: Node, rw: Rewriter) -> Rewrite:
    """Loop -> its body once for each trip, when shapes change between trips and the limit is small. The last resort."""
    loop = loop_at(node)
    if all(map(_keeps_shape, loop.states)) and not op_sized_by_trip(node):
        return Refusal("its shapes are the same in every trip")
    trips, size = number_in(loop.limit), sum(1 for _ in loop.body.walk())
    if not isinstance(trips, int) or not 0 < trips <= MAX_TRIPS or trips * size > MAX_NODES:
        return Refusal("it has no small fixed limit on its trips")
    if not is_pure(node):
        return Refusal("copies of a random operator would repeat one another")
    if any(TypeProto.FromString(state.initial.type.container).HasField("optional_type") for state in loop.states):
        return Refusal("it carries an optional, which only the Loop makes of its body's result")
    if loop.scans and not loop.is_entered():
        return Refusal("only the runtime knows the shape of a scan output after no trip")
    results = _every_trip(rw, loop, trips) if loop.is_counted() else _trips_while_true(rw, loop, trips)
    return dict(zip(node.outputs, results, strict=True))
