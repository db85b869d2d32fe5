"""The functions of dimensions that are not polynomials, each simplified as far as it provably goes."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from onnxopt.symbolic.order import bounds, less_equal
from onnxopt.symbolic.polynomial import Atom, Dim, Expr, Kind, divide_exactly, from_atom, from_terms, product, terms_of


def _commutative(kind: Kind, a: Dim, b: Dim) -> Dim:
    return from_atom(Atom(kind, args=tuple(sorted((a, b), key=lambda d: d.key if isinstance(d, Expr) else "~"))))


def minimum(a: Dim, b: Dim) -> Dim:
    return a if less_equal(a, b) else b if less_equal(b, a) else _commutative("min", a, b)


def maximum(a: Dim, b: Dim) -> Dim:
    return b if less_equal(a, b) else a if less_equal(b, a) else _commutative("max", a, b)


@functools.lru_cache(maxsize=1 << 14)
def floor_divide(a: Dim, b: Dim) -> Dim:
    """a // b, rounding down. Raises ZeroDivisionError for a divisor that is the number 0."""
    if isinstance(b, Expr):
        exact = divide_exactly(a, b)
        return from_atom(Atom("div", args=(a, b))) if exact is None else exact
    if isinstance(a, int):
        return a // b
    if b < 0:
        return floor_divide(-a, -b)
    whole = from_terms({monomial: k // b for monomial, k in a.terms.items()})
    rest = a - whole * b
    if isinstance(rest, int):
        return whole
    common = math.gcd(b, *(k for monomial, k in rest.terms.items() if monomial))
    rest, b = from_terms({monomial: k // common for monomial, k in rest.terms.items()}), b // common
    offset = terms_of(rest).get((), 0)
    inner = varying.atom if isinstance(varying := rest - offset, Expr) else None
    if inner and inner.kind == "div" and isinstance(step := inner.args[1], int):
        return whole + floor_divide(inner.args[0] + offset * step, step * b)
    quotient = from_atom(Atom("div", args=(rest, b)))
    low, high = bounds(quotient)
    return whole + (int(low) if low == high else quotient)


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
    return a if _absorbs(a, b) else b if _absorbs(b, a) else _commutative("broadcast", a, b)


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
