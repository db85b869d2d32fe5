"""Collects the constraints that a typed model puts on the sizes of its inputs."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field, replace

from onnx import TensorProto

from onnxopt.analysis.bodies import body_of
from onnxopt.analysis.control import taken_branch
from onnxopt.analysis.inference import MALFORMED
from onnxopt.graph import Graph, Model, Node, NotConstant, UnknownRank, Value
from onnxopt.graph.types import bits
from onnxopt.ops import axis_of
from onnxopt.ops.constraints import constraints_of
from onnxopt.sizing import CacheStep, Constraint, Flags, Relation, SizeSpace, Strength, input_space
from onnxopt.sizing.constraints import name_of, names_in
from onnxopt.symbolic import Dim, Expr, Shape, is_resolved, less_equal, product

_MOST_ANCESTORS = 64  # of a condition


@dataclass(frozen=True)
class _Scope:
    """When the nodes of a graph run."""

    when: Flags = frozenset()
    strength: Strength = Strength.REQUIRED
    call: str = field(default="", compare=False)
    """The node that they are the body of, which is the one that a user knows."""


def size_space(model: Model, body: Callable[[Node], Graph | None] = body_of) -> SizeSpace:
    """`body` gives what a call of a function does."""
    inputs = {value.name or "": value.type.shape or () for value in model.graph.inputs}
    if not any(isinstance(dim, Expr) for shape in inputs.values() for dim in shape):
        return SizeSpace()
    constraints: dict[Constraint, None] = {}
    tensors: set[tuple[int, Shape]] = set()
    steps: dict[CacheStep, Flags] = {}
    flags: dict[str, bool] = {}
    for node, scope in _visit(model.graph, _Scope(), body, set()):
        flags.update((name, True) for name, _ in scope.when)
        if step := _cache_step(node, model):
            steps.setdefault(step, scope.when)
        tensors.update((value.dtype, value.type.shape) for value in node.outputs if value.type.shape)
        constraints.update(dict.fromkeys(_constraints(node, scope)))
    declared, cache_flags = input_space(inputs, list(steps)), next(iter(steps.values()), frozenset())
    sizes = {product(shape) * max(bits(dtype) // 8, 1) for dtype, shape in tensors}
    return SizeSpace(
        roles=declared.roles,
        constraints=[*constraints, *declared.constraints],
        tensor_bytes=[size for size in sizes if isinstance(size, Expr) and is_resolved(size)],
        flags=flags | dict(cache_flags),
        cache_flags=cache_flags,
    )


def describe(node: Node) -> str:
    """A node as a message names it."""
    name = node.name or next((value.name for value in node.outputs if value.name), "")
    return f"the {node.op.rpartition('::')[2]} {name!r}"


def _visit(
    graph: Graph, scope: _Scope, body: Callable[[Node], Graph | None], seen: set[Hashable]
) -> Iterator[tuple[Node, _Scope]]:
    """Nodes of equal types are visited once, except Concat and Gather, whose constraints depend on more."""
    for node in graph.sorted():
        key = node.op, scope, *(v.type for v in (*node.inputs, *node.outputs))
        if key in seen and node.op not in ("Concat", "Gather") and not node.subgraphs:
            continue
        seen.add(key)
        yield node, scope
        for subgraph, inner in _subgraphs(node, scope):
            yield from _visit(subgraph, inner, body, seen)
        if called := body(node):
            yield from _visit(called, replace(scope, call=scope.call or describe(node)), body, seen)


def _subgraphs(node: Node, scope: _Scope) -> Iterator[tuple[Graph, _Scope]]:
    """The subgraphs that constrain sizes. A branch that is chosen by sizes does not, since it runs only if they fit."""
    if node.op == "If" and (taken := taken_branch(node)):
        yield taken, scope
    elif node.op == "If" and (flag := _flag(node)):
        name, then = flag
        for attribute, setting in (("then_branch", then), ("else_branch", not then)):
            yield node.attrs[attribute], replace(scope, when=scope.when | {(name, setting)})
    elif node.op != "If" or not _follows_sizes(node.inputs[0]):
        yield from ((subgraph, replace(scope, strength=Strength.LIKELY)) for subgraph in node.subgraphs)


def _flag(branching: Node) -> tuple[str, bool] | None:
    """The boolean input of the model that an If's condition is, and the setting of it that makes that true."""
    condition, setting, main = branching.inputs[0], True, branching.graph
    while node := condition.made_by("Cast", "Identity", "Not", "Reshape", "Squeeze", "Unsqueeze"):
        condition, setting = node.inputs[0], setting != (node.op == "Not")
    while main.owner:
        main = main.owner.graph
    is_flag = condition.dtype == TensorProto.BOOL and not condition.default and condition in main.inputs
    return (condition.name or "", setting) if is_flag else None


def _follows_sizes(condition: Value) -> bool:
    values = [condition]
    for value in values:
        if value.made_by("Shape", "Size") or len(values) > _MOST_ANCESTORS:
            return True
        values += value.producer.inputs if value.producer else ()
    return False


def _constraints(node: Node, scope: _Scope) -> Iterator[Constraint]:
    with contextlib.suppress(NotConstant, UnknownRank, *MALFORMED):
        for bare in filter(_constrains_inputs, constraints_of(node)):
            constraint = replace(bare, strength=scope.strength, when=scope.when, node=scope.call or describe(node))
            yield constraint
            # Of two sizes that are in order for all inputs, such as min(n, 1) and n, one may be meant to be 1.
            left, right = bare.left, bare.right
            if bare.relation is Relation.BROADCASTS and not (less_equal(left, right) or less_equal(right, left)):
                yield replace(constraint, relation=Relation.EQUAL, strength=Strength.INTENDED)


def _constrains_inputs(constraint: Constraint) -> bool:
    left, right = constraint.left, constraint.right
    if left == right or not (constraint.symbols and is_resolved(left) and is_resolved(right)):
        return False
    return constraint.relation is not Relation.AT_MOST or not less_equal(left, right)


def _cache_step(node: Node, model: Model) -> CacheStep | None:
    """How a node appends to a cache, which is an input that the model gives back longer."""
    step = _appended(node) if node.outputs else None
    if step is None or not name_of(step.past) or not is_resolved(step.new) or name_of(step.past) in names_in(step.new):
        return None
    if node.op != "Concat":
        return step
    caches = {_axes_of(step.past, value.type.shape) for value in model.graph.inputs}
    results = {_axes_of(step.past + step.new, value.type.shape) for value in node.graph.outputs}
    return step if any(map(any, caches & results)) else None


def _appended(node: Node) -> CacheStep | None:
    first, result = node.input(0).type.shape or (), node.output.type.shape or ()
    if node.op == "Concat" and len(first) == len(result) > 2:
        axis = axis_of(node)
        return CacheStep(first[axis], result[axis] - first[axis])
    # Its cache may be a buffer with room to spare, so the shapes of its definition do not show the step.
    if node.op == "com.microsoft::GroupQueryAttention" and len(first) == 3:
        cache = node.input(3).type.shape or ()
        return CacheStep(cache[2], first[1]) if len(cache) == 4 else None
    return None


def _axes_of(size: Dim, shape: Shape | None) -> tuple[bool, ...]:
    return tuple(dim == size for dim in shape or ())
