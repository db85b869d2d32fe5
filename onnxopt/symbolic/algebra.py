"""The functions of dimensions that rest on comparisons, each simplified as far as it provably goes."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from onnxopt.symbolic.order import less_equal
from onnxopt.symbolic.polynomial import Atom, Dim, Expr, Kind, bounds, floor_divide, from_atom, product, terms_of


def _order(dim: Dim) -> str:
    return dim.key if isinstance(dim, Expr) else "~"


def _commutative(kind: Kind, a: Dim, b: Dim) -> Dim:
    return from_atom(Atom(kind, args=tuple(sorted((a, b), key=_order))))


def minimum(a: Dim, b: Dim) -> Dim:
    return a if less_equal(a, b) else b if less_equal(b, a) else _commutative("min", a, b)


def maximum(a: Dim, b: Dim) -> Dim:
    return b if less_equal(a, b) else a if less_equal(b, a) else _commutative("max", a, b)


def _absorbs(a: Dim, b: Dim) -> bool:
    """Whether a is the result whenever a and b broadcast: it is 1 only where b is 1 too."""
    if isinstance(a, int):
        return a != 1
    if (atom := a.atom) and atom.kind == "broadcast":
        return b in atom.args or any(_absorbs(arg, b) for arg in atom.args)
    if atom and not atom.args and substitute(b, lambda leaf: 1 if leaf == atom else from_atom(leaf)) == 1:
        return True
    constant = a.terms.get((), 0)
    return bounds(a)[0] > 1 or bool((1 - constant) % math.gcd(*(k for monomial, k in a.terms.items() if monomial)))


@functools.lru_cache(maxsize=1 << 14)
def broadcast(a: Dim, b: Dim) -> Dim:
    """The size that two sizes broadcast to, in every run where they do."""
    if a == b or b == 1:
        return a
    if a == 1 or isinstance(b, int):
        return b
    if _absorbs(a, b):
        return a
    if _absorbs(b, a):
        return b
    # The order in which sizes are broadcast does not matter, so one order stands for all.
    sizes = broadcast_operands(a)
    for size in broadcast_operands(b):
        if not any(size == other or _absorbs(other, size) for other in sizes):
            sizes = [*(other for other in sizes if not _absorbs(size, other)), size]
    sizes.sort(key=_order)
    for size in sizes[::-1]:
        if _is_absorbed(size, sizes):
            sizes.remove(size)
    return functools.reduce(functools.partial(_commutative, "broadcast"), sizes)


def broadcast_operands(dim: Dim) -> list[Dim]:
    """The sizes that a dimension is the broadcast of, or else itself."""
    if isinstance(dim, Expr) and dim.atom and dim.atom.kind == "broadcast":
        return [operand for argument in dim.atom.args for operand in broadcast_operands(argument)]
    return [dim]


def _is_absorbed(size: Dim, sizes: list[Dim]) -> bool:
    """Whether a symbol is known to change nothing in a broadcast with the others of these sizes."""
    if not isinstance(size, Expr) or not size.atom or not size.atom.absorbed_by:
        return False
    others = {other.atom.name for other in sizes if other != size and isinstance(other, Expr) and other.atom}
    return others.issuperset(size.atom.absorbed_by)


_FUNCTIONS: dict[str, Callable[[Dim, Dim], Dim]] = {
    "div": lambda a, b: floor_divide(a, b) if b != 0 else 0,  # no run that succeeds divides by zero
    "min": minimum,
    "max": maximum,
    "broadcast": broadcast,
}


def substitute(dim: Dim, value_of: Callable[[Atom], Dim]) -> Dim:
    """Replace each symbol and unknown, and simplify."""

    def rebuilt(atom: Atom) -> Dim:
        return _FUNCTIONS[atom.kind](*(substitute(arg, value_of) for arg in atom.args)) if atom.args else value_of(atom)

    total: Dim = 0
    for monomial, k in terms_of(dim).items():
        total = total + product(map(rebuilt, monomial)) * k
    return total


def evaluate(dim: Dim, size_of: Callable[[Atom], int]) -> int:
    number = dim if isinstance(dim, int) else substitute(dim, size_of)
    assert isinstance(number, int)
    return number
