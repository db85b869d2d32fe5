"""Which axes of one name the operators prove to be equal, in every run that succeeds.

A broadcast proves nothing, but what follows it may. Take a decoder with "batch" on ids[a, s], pos[b, s] and past[c, p]:

    q = rotate(embed(ids), pos)        has the batch broadcast(a, b)
    k = Concat(past, q)                needs c == broadcast(a, b)
    y = Reshape(attend(q, k), [a, s, -1]) @ w     needs as many rows as ids has, so broadcast(a, b) == a

So b is a or 1, which its symbol then says, and c is a. Only nodes that run whatever the inputs are count.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping

from onnxopt.analysis import walks
from onnxopt.analysis.inference import MALFORMED
from onnxopt.analysis.nonempty import Nonempty
from onnxopt.graph import Graph, Node, NotConstant, UnknownRank
from onnxopt.ops.constraints import constraints_of
from onnxopt.sizing import Relation
from onnxopt.sizing.constraints import name_of
from onnxopt.symbolic import Atom, Dim, Expr, divide_exactly, equal, is_resolved, product, substitute, symbol, symbols
from onnxopt.symbolic.algebra import broadcast_operands
from onnxopt.symbolic.polynomial import from_atom, terms_of

_STRICT = (
    *("Concat", "GridSample", "ScatterElements"),
    *("Gemm", "MatMul", "MatMulInteger", "QLinearMatMul"),
    *("GRU", "LSTM", "RNN"),
)
"""The operators that fail unless the sizes that `constraints_of` calls equal are so."""
_FUSED: dict[str, tuple[tuple[int, tuple[int, ...]], ...]] = {
    "com.microsoft::EmbedLayerNormalization": ((0, (0, 1, 7)), (1, (0, 1, 7))),
    "com.microsoft::GroupQueryAttention": ((0, (0, 3, 4)), (2, (3, 4))),
}
"""What ONNX Runtime's fused kernels check, though their definitions would broadcast: an axis, and its operands."""


def proven_sizes(graph: Graph, names: Mapping[str, str]) -> dict[str, Dim]:
    """The size that each symbol of a typed graph is proven to be. `names` has each symbol's declared name, in order."""
    proofs = _Proofs(names)
    is_nonempty = functools.partial(Nonempty().holds, graph=graph, version=0)
    equations = dict.fromkeys(equation for node in _needed_nodes(graph) for equation in _equations(node))
    for left, right in equations:
        for larger, smaller in _equal_broadcasts(left, right, is_nonempty):
            proofs.absorb(proofs.current(larger), proofs.current(smaller))
    for left, right in equations:
        proofs.equate(proofs.current(left), proofs.current(right))
        leaves = {leaf.name: leaf for leaf in sorted(symbols(left) | symbols(right))}
        for leaf in leaves.values():
            if len(leaf.absorbed_by) == 1 and leaf.absorbed_by[0] in leaves:
                larger = from_atom(leaves[leaf.absorbed_by[0]])
                if _cannot_be_broadcast(leaf, (left, right), is_nonempty) and is_nonempty(larger):
                    proofs.equate(proofs.current(from_atom(leaf)), proofs.current(larger))
    return proofs.sizes


class _Proofs:
    def __init__(self, names: Mapping[str, str]) -> None:
        self._names = names
        self._places = {own: place for place, own in enumerate(names)}
        self.sizes: dict[str, Dim] = {}

    def current(self, size: Dim) -> Dim:
        return substitute(size, lambda leaf: self.sizes.get(leaf.name, from_atom(leaf)))

    def _replace(self, old: str, new: Dim) -> None:
        self.sizes = {own: new if name_of(size) == old else size for own, size in self.sizes.items()}
        self.sizes[old] = new

    def _share_a_name(self, axes: list[str]) -> bool:
        return all(axes) and len({self._names[own] for own in axes}) == 1

    def absorb(self, larger: Dim, smaller: Dim) -> None:
        """Learn that a broadcast equals the broadcast of only some of its operands."""
        kept = [name_of(size) for size in broadcast_operands(smaller)]
        operands = [name_of(size) for size in broadcast_operands(larger)]
        if self._share_a_name(operands) and set(kept) < set(operands):
            for own in operands:
                if own not in kept:
                    self._replace(own, symbol(own, absorbed_by=tuple(kept)))

    def equate(self, left: Dim, right: Dim) -> None:
        """Learn from an equation that comes down to x == y. The later axis takes the earlier one's symbol."""
        terms = terms_of(left - right)
        if len(terms) != 2 or sum(terms.values()) != 0 or any(len(monomial) != 1 for monomial in terms):
            return
        sizes = {name_of(from_atom(atom)): from_atom(atom) for (atom,) in terms}
        if len(sizes) == 2 and self._share_a_name(list(sizes)):
            earlier, later = sorted(sizes, key=self._places.__getitem__)
            self._replace(later, sizes[earlier])


def _needed_nodes(graph: Graph) -> list[Node]:
    """The nodes that an output depends on. A runtime may leave out the others."""
    needed = {value.producer for value in walks.reachable(graph.outputs, walks.operands)}
    return [node for node in graph.sorted() if node in needed]


def _equations(node: Node) -> list[tuple[Dim, Dim]]:
    found: list[tuple[Dim, Dim]] = []
    with contextlib.suppress(NotConstant, UnknownRank, *MALFORMED):
        if node.op == "Reshape":
            found = [(product(node.inputs[0].shape), product(node.output.shape))]
        elif node.op in _FUSED:
            for axis, slots in _FUSED[node.op]:
                found += itertools.pairwise(node.input(slot).shape[axis] for slot in slots if node.input(slot))
        elif node.op in _STRICT:
            found = [(each.left, each.right) for each in constraints_of(node) if each.relation is Relation.EQUAL]
    return [(left, right) for left, right in found if left != right and is_resolved(left) and is_resolved(right)]


def _equal_broadcasts(left: Dim, right: Dim, is_nonempty: Callable[[Dim], bool]) -> Iterator[tuple[Dim, Dim]]:
    """broadcast(a, b) * broadcast(c, d) == a * c gives broadcast(a, b) == a and broadcast(c, d) == c.

    That needs a and c to be at least 1. Each broadcast is then a whole multiple of its partner, so it holds as well
    if the two sides are written as a quotient that is rounded down.
    """
    for one, other in ((left, right), (right, left)):
        if isinstance(one, Expr) and one.atom and one.atom.kind == "div" and isinstance(other, int):
            dividend, divisor = one.atom.args
            one, other = dividend, divisor * other
        if len(terms_of(one)) != 1 or len(terms_of(other)) != 1:
            continue
        ((larger, coefficient),), ((smaller, other_coefficient),) = terms_of(one).items(), terms_of(other).items()
        pairs = _paired(larger, smaller) if coefficient == other_coefficient else []
        is_direct = len(pairs) == 1 and one in (left, right)
        if is_direct or all(is_nonempty(size) for _, size in pairs):
            yield from pairs


def _paired(larger: tuple[Atom, ...], smaller: tuple[Atom, ...]) -> list[tuple[Dim, Dim]]:
    """Pair each factor of `larger` with the factor of `smaller` that it is a broadcast of. Empty if one has none."""
    rest = product(map(from_atom, smaller))
    pairs: list[tuple[Dim, Dim]] = []
    for size in map(from_atom, larger):
        operands = broadcast_operands(size)
        parts = [part for part in map(from_atom, smaller) if set(broadcast_operands(part)) <= set(operands)]
        for part in (*parts, *operands):
            if (quotient := divide_exactly(rest, part)) is not None:
                rest = quotient
                pairs.append((size, part))
                break
        else:
            return []
    return pairs if rest == 1 else []


def _cannot_be_broadcast(absorbed: Atom, equation: tuple[Dim, Dim], is_nonempty: Callable[[Dim], bool]) -> bool:
    """Whether an equation fails wherever a symbol is 1 and the one symbol that absorbs it is more."""

    def when_broadcast(leaf: Atom) -> Dim:
        if leaf == absorbed:
            return 1
        return from_atom(leaf) + (2 if leaf.name in absorbed.absorbed_by else int(is_nonempty(from_atom(leaf))))

    return equal(*(substitute(side, when_broadcast) for side in equation)) is False
