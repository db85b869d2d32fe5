"""Ifs that TensorRT refuses. It works out the shapes of both branches, whichever of them runs."""

from __future__ import annotations

from onnxopt.graph import Node, Value, parameter
from onnxopt.passes.rules import Refusal, Rewrite, Rewriter, rule
from onnxopt.passes.shape_nodes import materialize
from onnxopt.passes.subgraphs import Subgraph
from onnxopt.symbolic import Dim
from onnxopt.targets.tensorrt.legalize.masks import downstream
from onnxopt.targets.tensorrt.legalize.rules import legalizer
from onnxopt.targets.tensorrt.legalize.subgraphs import BRANCHES
from onnxopt.targets.tensorrt.legalize.tensors import (
    flattened,
    length,
    unflattened,
)
from onnxopt.targets.tensorrt.limits.control_flow import is_inside_if, results_of_uneven_length

MAX_MOVED = 200
"""The most nodes that may move into the branches."""


class _Branch(Subgraph):
    """A copy of one branch, in which the If's results stand for the branch's own."""

    def __init__(self, rw: Rewriter, node: Node, key: str) -> None:
        super().__init__(rw, node.attrs[key])
        self.copies |= zip(node.outputs, map(self.copy_of, node.attrs[key].outputs), strict=True)

    def append(self, node: Node) -> None:
        with self.building():
            copy = self.rw.like(node, *map(self.copy_of, node.inputs))
        self.copies |= zip(node.outputs, copy.outputs, strict=True)


def _join(rw: Rewriter, node: Node, branches: list[_Branch], results: list[Value]) -> dict[Value, Value]:
    """A new If that gives each branch's copy of these results."""
    graphs = (branch.finish([branch.copies[value] for value in results]) for branch in branches)
    joined = rw.node("If", node.inputs, len(results), dict(zip(BRANCHES, graphs, strict=True)))
    return dict(zip(results, joined.outputs, strict=True))


@legalizer("If")
def equalize_ranks(node: Node, rw: Rewriter) -> Rewrite:
    """f(if c then a else b) -> if c then f(a) else f(b), when a and b differ in rank and f(a) and f(b) do not."""
    branches = [_Branch(rw, node, key) for key in BRANCHES]
    moved, later = {node: None}, iter(downstream(node)[:MAX_MOVED])
    while True:
        results = [v for n in moved for v in n.outputs if any(reader not in moved for reader, _ in v.uses)]
        if all(branches[0].copies[value].rank == branches[1].copies[value].rank for value in results):
            break
        if (following := next(later, None)) is None or following.subgraphs:
            return Refusal("the ranks do not become equal soon after it")
        moved[following] = None
        for branch in branches:
            branch.append(following)
    return _join(rw, node, branches, results)


class _Sizes:
    """The sizes of an If's results, as values outside it.

    TensorRT takes no size from the elements of an If's result, but it does from a result's shape. So a size that
    depends on the branch leaves the If as the length of a dummy vector. Equal sizes share one.
    """

    def __init__(self, rw: Rewriter, node: Node, branches: list[_Branch]) -> None:
        self._rw, self._node, self._branches = rw, node, branches
        self._shared: dict[tuple[Dim, ...], Value] = {}
        self.dummies: dict[tuple[Dim, ...], Value] = {}

    def request(self, result: Value) -> list[tuple[Dim, ...]]:
        """Make the sizes of one result available. Returns a key for `get` for each axis: its size in both branches."""
        keys = list(zip(*(branch.copies[result].shape for branch in self._branches), strict=True))
        for axis, key in enumerate(keys):
            if key in self._shared or key in self.dummies:
                continue
            if key[0] == key[1] and (size := materialize(self._rw, key[:1], self._node.operands())):
                self._shared[key] = size
            else:
                self.dummies[key] = self._dummy(result, axis)
        return keys

    def _dummy(self, result: Value, axis: int) -> Value:
        dummy = Value()
        for branch in self._branches:
            with branch.building():
                branch.copies[dummy] = self._rw.op("ConstantOfShape", length(self._rw, branch.copies[result], axis))
        return dummy

    def get(self, key: tuple[Dim, ...], joined: dict[Value, Value]) -> Value:
        return self._shared.get(key) or self._rw.op("Shape", joined[self.dummies[key]])


@legalizer("If")
def equalize_lengths(node: Node, rw: Rewriter) -> Rewrite:
    """if c then a else b -> reshape(if c then flatten(a) else flatten(b)), when a and b differ in length.

    The builder fails on a result that has a size which depends on the branch beside a dynamic one which does not.
    """
    uneven = results_of_uneven_length(node)
    branches = [_Branch(rw, node, key) for key in BRANCHES]
    sizes = _Sizes(rw, node, branches)
    shapes = {result: sizes.request(result) for result in uneven}
    for branch in branches:
        with branch.building():
            branch.copies |= {result: flattened(rw, branch.copies[result]) for result in uneven}
    joined = _join(rw, node, branches, [*node.outputs, *sizes.dummies.values()])
    for result, keys in shapes.items():
        joined[result] = unflattened(rw, joined[result], [sizes.get(key, joined) for key in keys])
    return {result: joined[result] for result in node.outputs}


@rule("Squeeze")
def squeeze_by_gather(node: Node, rw: Rewriter) -> Rewrite:
    """Squeeze(x, axis) -> Gather(x, 0, axis) inside an If, when the axis may be longer while the other branch runs."""
    x, axes = node.inputs[0], parameter(node, "axes", ())
    if not is_inside_if(node) or all(x.shape[axis] == 1 for axis in axes):
        return Refusal("its axes have length 1 in every run")
    for axis in sorted((axis % x.rank for axis in axes), reverse=True):
        x = rw.op("Gather", x, rw.ints(0), axis=axis)
    return x
