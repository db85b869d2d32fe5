"""Integer polynomials in canonical form, so that `==` means "equal for every size".

A dimension is a plain `int` whenever it can be. `a != b` only says that equality is not proven.
"""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Iterable, Mapping
from typing import Literal, TypeAlias

Kind: TypeAlias = Literal["symbol", "unknown", "div", "min", "max", "broadcast"]


class Atom:
    """A variable of a polynomial: a size, which is never negative, or a function of other dimensions.

    A "symbol" is a dimension of an input, and an "unknown" a size that only a run can tell.
    """

    __slots__ = ("args", "key", "kind", "leaves", "name")

    def __init__(self, kind: Kind, name: str = "", args: tuple[Dim, ...] = ()) -> None:
        self.kind, self.name, self.args = kind, name, args
        self.key: str = f"{kind}{name!r}({','.join(a.key if isinstance(a, Expr) else str(a) for a in args)})"
        self.leaves: frozenset[Atom] = frozenset().union(*map(symbols, args)) if args else frozenset([self])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Atom) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __lt__(self, other: Atom) -> bool:
        return self.key < other.key

    def __repr__(self) -> str:
        if self.kind == "div":
            top, bottom = (f"({arg})" if " " in str(arg) or "*" in str(arg) else arg for arg in self.args)
            return f"({top}//{bottom})"
        return f"{self.kind}({', '.join(map(str, self.args))})" if self.args else self.name


Monomial: TypeAlias = tuple[Atom, ...]


class Expr:
    """A polynomial that is not a constant. Its terms stand in graded order, the leading one first.

    Equal polynomials are one object, so shapes compare and hash as fast as tuples of numbers.
    """

    __slots__ = ("__weakref__", "key", "terms")
    key: str
    terms: dict[Monomial, int]

    def __new__(cls, terms: dict[Monomial, int]) -> Expr:
        terms = dict(sorted(terms.items(), key=lambda term: (-len(term[0]), term[0]))) if len(terms) > 1 else terms
        key = "+".join(f"{k}*{'*'.join(a.key for a in monomial)}" for monomial, k in terms.items())
        fresh = super().__new__(cls)
        fresh.terms, fresh.key = terms, key
        return _interned.setdefault(key, fresh)

    @property
    def atom(self) -> Atom | None:
        """The atom that this is, if it is no more than one."""
        (monomial, k), *rest = self.terms.items()
        return monomial[0] if k == 1 and len(monomial) == 1 and not rest else None

    def __add__(self, other: Dim) -> Dim:
        return _add(self, other)

    def __mul__(self, other: Dim) -> Dim:
        return _multiply(self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __floordiv__(self, other: Dim) -> Dim:
        from onnxopt.symbolic.algebra import floor_divide  # which builds on this module

        return floor_divide(self, other)

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __repr__(self) -> str:
        text = ""
        for monomial, k in self.terms.items():
            factors = [abs(k), *monomial] if abs(k) != 1 or not monomial else monomial
            text += (" - " if k < 0 else " + ") + "*".join(map(str, factors))
        return text[3:] if text[1] == "+" else f"-{text[3:]}"


Dim: TypeAlias = int | Expr
Shape: TypeAlias = tuple[Dim, ...]
_interned: weakref.WeakValueDictionary[str, Expr] = weakref.WeakValueDictionary()
_unknowns = itertools.count()


def from_atom(atom: Atom) -> Expr:
    return Expr({(atom,): 1})


def from_terms(terms: Mapping[Monomial, int]) -> Dim:
    kept = {monomial: k for monomial, k in terms.items() if k}
    return Expr(kept) if any(kept) else kept.get((), 0)


def terms_of(dim: Dim) -> Mapping[Monomial, int]:
    return dim.terms if isinstance(dim, Expr) else {(): dim} if dim else {}


def symbol(name: str) -> Expr:
    """A dimension of an input. Symbols of one name are one size."""
    return from_atom(Atom("symbol", name))


def unknown() -> Expr:
    """A size that equals no other, as far as anyone can tell."""
    return from_atom(Atom("unknown", f"?{next(_unknowns):09}"))


def symbols(dim: Dim) -> frozenset[Atom]:
    """The symbols and unknowns that a dimension depends on."""
    return frozenset().union(*(atom.leaves for monomial in terms_of(dim) for atom in monomial))


def is_resolved(dim: Dim) -> bool:
    """Whether the shapes of the inputs determine the dimension."""
    return isinstance(dim, int) or all(leaf.kind == "symbol" for leaf in symbols(dim))


def product(dims: Iterable[Dim]) -> Dim:
    result: Dim = 1
    for dim in dims:
        result = result * dim
    return result


@functools.lru_cache(maxsize=1 << 14)
def _add(a: Expr, b: Dim) -> Dim:
    terms = dict(a.terms)
    for monomial, k in terms_of(b).items():
        terms[monomial] = terms.get(monomial, 0) + k
    return from_terms(terms)


@functools.lru_cache(maxsize=1 << 14)
def _multiply(a: Expr, b: Dim) -> Dim:
    terms: dict[Monomial, int] = {}
    for (left, j), (right, k) in itertools.product(a.terms.items(), terms_of(b).items()):
        monomial = tuple(sorted(left + right))
        terms[monomial] = terms.get(monomial, 0) + j * k
    return from_terms(terms)


@functools.lru_cache(maxsize=1 << 14)
def divide_exactly(a: Dim, b: Dim) -> Dim | None:
    """The polynomial q with a = q * b, if there is one."""
    if b == 0:
        return None
    divisor, scale = next(iter(terms_of(b).items()))
    quotient: Dim = 0
    while a != 0:
        leading, k = next(iter(terms_of(a).items()))
        rest = list(leading)
        for atom in divisor:
            if atom not in rest:
                return None
            rest.remove(atom)
        if k % scale:
            return None
        term = from_terms({tuple(rest): k // scale})
        quotient, a = quotient + term, a - term * b
    return quotient
