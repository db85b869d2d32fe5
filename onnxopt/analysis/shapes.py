"""The type of every value, kept current across edits. Only input shapes and operator semantics are evidence.

A type holds in every run that succeeds. Two things are taken on trust: a dimension fits in 32 bits where the model
casts it so, and a computed size in a Reshape's target means itself if it is 0 only when some tensor is empty.
"""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterator, Mapping, Sequence

from onnxopt.analysis.control import CONTROL_FLOW, taken_branch
from onnxopt.analysis.equalities import proven_sizes
from onnxopt.analysis.inference import MALFORMED, infer, is_invalid
from onnxopt.arguments import axis_label
from onnxopt.errors import InputError
from onnxopt.graph import Builder, Graph, Journal, Model, Node, NotConstant, Type, UnknownRank, Value
from onnxopt.graph.dimensions import dimension_names, distinct_symbols
from onnxopt.graph.functions import Functions
from onnxopt.ops import Family, operator
from onnxopt.ops.custom import custom_types
from onnxopt.ops.definitions.instantiate import instantiate
from onnxopt.ops.definitions.library import is_defined
from onnxopt.ops.schemas import from_type_proto
from onnxopt.ops.shapes import constant_type, precision
from onnxopt.symbolic import Atom, Dim, Expr, is_resolved, substitute, symbol, symbols
from onnxopt.symbolic.polynomial import from_atom

_UNTYPED = Type()
_PROOF_ROUNDS = 3  # each round may enable further proofs


def _better(a: Dim, b: Dim) -> Dim:
    return a if a == b or precision(a) <= precision(b) else b


def merge(a: Type, b: Type) -> Type:
    """Combine two valid types of one value into the most precise one. A tie goes to `a`."""
    if a == b or b == _UNTYPED:
        return a
    shape, data = b.shape if a.shape is None else a.shape, b.data if a.data is None else a.data
    if a.shape is not None and b.shape is not None:
        if len(a.shape) != len(b.shape):  # both are true only because no run gets here
            return a
        shape = tuple(map(_better, a.shape, b.shape))
    if a.data is not None and b.data is not None and len(a.data) == len(b.data):
        data = tuple(y if x is None else x if y is None else _better(x, y) for x, y in zip(a.data, b.data, strict=True))
    return Type(a.dtype or b.dtype, shape, data, a.container or b.container)


def cannot_run(node: Node) -> bool:
    """Whether the types prove that the node fails whenever it is reached."""
    if node.op != "If":
        return is_invalid(node)
    branches = [taken] if (taken := taken_branch(node)) else node.subgraphs
    return all(any(map(cannot_run, branch.nodes)) for branch in branches)


def _input_type(value: Value, axis_symbols: Mapping[str, str]) -> Type:
    def dim_for(axis: int, declared: str) -> Dim:
        return symbol(axis_symbols[axis_label(value.name or "", axis)])

    return from_type_proto(value.info.type, dim_for) if value.info else _UNTYPED


def _with_sizes(known: Type, sizes: Mapping[str, Dim]) -> Type:
    def size_of(leaf: Atom) -> Dim:
        return sizes.get(leaf.name, from_atom(leaf))

    return known._replace(shape=known.shape and tuple(substitute(dim, size_of) for dim in known.shape))


def _leaves(types: Sequence[Type]) -> set[object]:
    dims = (dim for known in types for dim in (*(known.shape or ()), *(known.data or ())))
    return {leaf for dim in dims if isinstance(dim, Expr) for leaf in symbols(dim)}


def _same_sizes(a: Sequence[Type], b: Sequence[Type]) -> bool:
    """Whether the types agree on every size that the inputs determine."""

    def resolved(known: Type) -> list[Dim | None]:
        return [dim if is_resolved(dim) else None for dim in known.shape or ()]

    return all(x == y or resolved(x) == resolved(y) for x, y in zip(a, b, strict=True))


def _finds_more_equal(planned: Sequence[Type], inferred: Sequence[Type]) -> bool:
    """Whether inference has one unknown for two sizes that the planned types tell apart."""
    first: dict[Dim, Dim] = {}
    for old, new in zip(planned, inferred, strict=True):
        for old_size, size in zip(old.shape or (), new.shape or (), strict=False):
            if not is_resolved(size) and first.setdefault(size, old_size) != old_size:
                return True
    return False


class Shapes:
    """Sets `Value.type` throughout a model.

    Each dynamic axis of an input is its own symbol, until operators prove it equal to another. Only to choose examples
    may `axis_symbols` give one symbol to several axes. Inputs that have their types keep them.
    """

    merge = staticmethod(merge)

    def __init__(self, model: Model, axis_symbols: Mapping[str, str] | None = None) -> None:
        self._opsets = model.opsets
        self.functions = Functions(model)
        self._cache: dict[Hashable, list[Type]] = {}
        self._trail: list[tuple[Value, Type]] | None = None
        self._declared_names: dict[str, str] = {}
        self._opaque: list[Node] = []
        """The nodes whose bodies the proofs of equal sizes did not look into."""
        graph = model.graph
        if graph.inputs and all(value.type != _UNTYPED for value in graph.inputs):
            self._enter(graph, [], False)
            return
        own_symbols = axis_symbols or distinct_symbols(graph)
        self._enter(graph, [_input_type(value, own_symbols) for value in graph.inputs], False)
        if not axis_symbols:
            self._declared_names = {own_symbols[label]: name for label, name in dimension_names(graph).items()}
            self._prove_equalities(graph)

    def _prove_equalities(self, graph: Graph) -> bool:
        """Type the model again with what its operators prove of the axes that share a name. Says whether it did."""
        names = self._declared_names
        self._opaque = [node for node in graph.nodes if node.subgraphs or self.functions.can_expand(node)]
        is_retyped = False
        for _ in range(_PROOF_ROUNDS if len(set(names.values())) < len(names) else 0):
            if not (proven := proven_sizes(graph, names)):
                break
            inputs = [_with_sizes(value.type, proven) for value in graph.inputs]
            for value in _defined(graph):
                value.type = _UNTYPED
            self._enter(graph, inputs, False)
            is_retyped = True
        return is_retyped

    def update(self, node: Node) -> bool:
        """Infer a node's outputs again, keeping what was known. Says whether any type changed."""
        for value in node.inputs:
            if value.const and value.type.shape is None:
                value.type = constant_type(value.const)
        changed = False
        for value, known in zip(node.outputs, self._infer(node), strict=False):
            changed |= self.refine(value, known)
        return changed

    def refine(self, value: Value, known: Type) -> bool:
        """Merge a type into a value's own. Says whether that changed it."""
        if value.type != _UNTYPED:
            known = merge(value.type, known)
        if known == value.type:
            return False
        self._set(value, known)
        return True

    def forget_plans(self, graph: Graph) -> bool:
        """Discard all types if fresh inference would express some size differently, and still know every rank.

        Rewrites record the types that they planned, which a reader of the saved model does not have.
        That reader may also prove more sizes equal, from a branch or a function that has been inlined.
        Says whether they were discarded, and must be inferred again.
        """
        values = [value for value in _defined(graph) if value not in graph.inputs]
        planned = [value.type for value in values]
        with self.tentatively():
            for value in values:
                self._set(value, _UNTYPED)
            self._enter(graph, [], False)
            inferred = [value.type for value in values]
        loses_rank = any(a.shape is not None and b.shape is None for a, b in zip(planned, inferred, strict=True))
        if loses_rank:
            return False
        proves_more = any(not node.alive for node in self._opaque) and self._prove_equalities(graph)
        if not proves_more and _same_sizes(planned, inferred) and not _finds_more_equal(planned, inferred):
            return False
        for value in values:
            self._set(value, _UNTYPED)
        return True

    @contextlib.contextmanager
    def tentatively(self) -> Iterator[None]:
        """Take back, at the end of the block, all that was inferred within it."""
        outer, trail = self._trail, list[tuple[Value, Type]]()
        self._trail = trail
        try:
            yield
        finally:
            self._trail = outer
            for value, known in reversed(trail):
                value.type = known

    def _set(self, value: Value, known: Type) -> None:
        if self._trail is not None:
            self._trail.append((value, value.type))
        value.type = known

    def _enter(self, graph: Graph, inputs: Sequence[Type], tentative: bool) -> list[Type]:
        """Type a graph. A tentative run starts afresh, so that its unknowns are newer than any outside it."""
        if tentative:
            with self.tentatively():
                for value in _defined(graph):
                    self._set(value, _UNTYPED)
                return self._enter(graph, inputs, False)
        for value, known in zip(graph.inputs, inputs, strict=False):
            self.refine(value, known)
        for value in (*graph.initializers, *graph.outputs):
            if value.const and value.type.shape is None:
                value.type = constant_type(value.const)
        for value, sparse in zip(graph.sparse, graph.shell.sparse_initializer, strict=True):
            if value not in graph.inputs:
                value.type = Type(sparse.values.data_type, tuple(sparse.dims))
        for node in graph.sorted():
            self.update(node)
        return [value.type for value in graph.outputs]

    def _infer(self, node: Node) -> list[Type]:
        if node.subgraphs:
            return self._through_subgraphs(node)
        row = operator(node)
        if not row.pure:
            if self.functions.can_expand(node):
                return self._through_function(node)
            if (types := custom_types(node)) is not None:
                return types
        if node.op == "Constant":
            return infer(node, self._opsets)
        inputs = [value.type for value in node.inputs]
        # A short constant may be a parameter whose type does not hold its elements, such as a Resize's scales.
        parameters = row.family is Family.OTHER and [
            value.const for value in node.inputs if value.const and value.type.data is None and value.rank < 2
        ]
        key = (node.op, len(node.outputs), *node.attrs.items(), *inputs, *(parameters or ()))
        try:
            cached = self._cache.get(key)
        except TypeError:  # a rare kind of attribute
            return self._plain(node)
        if cached is None:
            cached = self._plain(node)
            if _leaves(cached) <= _leaves(inputs) and all(value.name != "" for value in node.outputs):
                self._cache[key] = cached
        return cached

    def _through_subgraphs(self, node: Node) -> list[Type]:
        with contextlib.suppress(NotConstant, *MALFORMED):
            if node.op in CONTROL_FLOW:
                return CONTROL_FLOW[node.op](node, self._enter)
        for graph in node.subgraphs:
            self._enter(graph, [], False)
        return []

    def _plain(self, node: Node) -> list[Type]:
        return (self._through_function(node) if is_defined(node.op) else []) or infer(node, self._opsets)

    def _through_function(self, call: Node) -> list[Type]:
        body = self.body(call)
        return [value.type for value in body.outputs] if body else []

    def body(self, call: Node) -> Graph | None:
        """What a call of a local function or a defined operator does, as a typed graph that is no part of the model.

        Its inputs and outputs stand for the call's, slot by slot. None if there is no body, or none for this call.
        """
        scratch = Graph(Journal())
        scratch.inputs = [value and Value(const=value.const) for value in call.inputs]
        for stand_in, value in zip(scratch.inputs, call.inputs, strict=True):
            stand_in.type = value.type
        try:
            if self.functions.can_expand(call):
                outputs = self.functions.expand(call, scratch, scratch.inputs)
                self._enter(scratch, [], False)
            elif is_defined(call.op):
                outputs = instantiate(call, scratch.inputs, _TypingBuilder(scratch, self._opsets.get("", 0), self))
            else:
                return None
        except (InputError, NotConstant, UnknownRank):
            return None
        scratch.set_outputs(outputs, [])
        return scratch


@contextlib.contextmanager
def typed_with(model: Model, axis_symbols: Mapping[str, str]) -> Iterator[Shapes]:
    """Within the block, the model's types are in terms of these symbols for its inputs' axes."""
    before = {value: value.type for value in _defined(model.graph)}
    for value in before:
        value.type = _UNTYPED
    try:
        yield Shapes(model, axis_symbols)
    finally:
        for value, known in before.items():
            value.type = known


class _TypingBuilder(Builder):
    def __init__(self, graph: Graph, opset: int, shapes: Shapes) -> None:
        super().__init__(graph, opset)
        self._shapes = shapes

    def added(self, node: Node) -> None:
        self._shapes.update(node)


def _defined(graph: Graph) -> Iterator[Value]:
    yield from graph.inputs
    for node in graph.nodes:
        yield from (value for value in node.outputs if not value.const)
        for subgraph in node.subgraphs:
            yield from _defined(subgraph)
