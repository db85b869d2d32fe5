"""Comparisons of dimensions, and min, max and broadcast, which use them to simplify their results.

A comparison answers True, False, or None if the answer depends on the sizes.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from onnxopt.symbolic.polynomial import Atom, Dim, Expr, Kind, bounds, floor_divide, from_atom, product, terms_of

_PROOF_DEPTH = 4  # case splits per comparison; each doubles the work


@functools.lru_cache(maxsize=1 << 14)
def _never_negative(dim: Dim, depth: int = _PROOF_DEPTH) -> bool:
    """Prove dim >= 0 from intervals, replacing one linear min, max or quotient at a time by what bounds it."""
    low, high = bounds(dim)
    if low >= 0 or high < 0 or not depth or not isinstance(dim, Expr):
        return low >= 0
    for monomial, k in dim.terms.items():
        if len(monomial) != 1 or not (atom := monomial[0]).args:
            continue
        rest, (a, b) = dim - from_atom(atom) * k, atom.args
        if atom.kind == "div":
            # b * (a // b) lies in [a - b + 1, a], and an integer that exceeds -1 is not negative.
            if isinstance(b, int) and b > 0:
                scaled = rest * b + (a - b + 1 if k > 0 else a) * k
                if _never_negative(scaled + b - 1, depth - 1):
                    return True
        else:
            either_will_do = atom.kind == ("max" if k > 0 else "min")
            if (any if either_will_do else all)(_never_negative(rest + arg * k, depth - 1) for arg in (a, b)):
                return True
    return False


def less_equal(a: Dim, b: Dim) -> bool | None:
    gap = b - a
    if isinstance(gap, int):
        return gap >= 0
    if _never_negative(gap):
        return True
    return False if _never_negative(-gap - 1) else None


def equal(a: Dim, b: Dim) -> bool | None:
    if a == b:
        return True
    answers = {less_equal(a, b), less_equal(b, a)}
    if False in answers:
        return False
    return None if None in answers else True


def _order(dim: Dim) -> str:
    return dim.key if isinstance(dim, Expr) else "~"


def _commutative(kind: Kind, a: Dim, b: Dim) -> Dim:
    return from_atom(Atom(kind, args=tuple(sorted((a, b), key=_order))))


def minimum(a: Dim, b: Dim) -> Dim:
    if less_equal(a, b):
        return a
    return b if less_equal(b, a) else _commutative("min", a, b)


def maximum(a: Dim, b: Dim) -> Dim:
    if less_equal(a, b):
        return b
    return a if less_equal(b, a) else _commutative("max", a, b)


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
    # The order in which sizes are broadcast does not matter, so they are sorted.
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
