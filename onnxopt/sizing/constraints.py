"""A relation between two dimensions, which can be tested for many sizes at once."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from onnxopt.symbolic import Atom, Dim, Expr, symbols
from onnxopt.symbolic.polynomial import terms_of

Sizes: TypeAlias = Mapping[str, int]
Flags: TypeAlias = frozenset[tuple[str, bool]]
"""Some boolean inputs, each with a setting."""
Assignment: TypeAlias = Mapping[str, Any]
"""A number for each symbol, or an array of numbers to try."""


class Relation(enum.Enum):
    EQUAL = enum.auto()
    BROADCASTS = enum.auto()
    """The sizes are equal, or one is 1."""
    AT_MOST = enum.auto()


class Strength(enum.IntEnum):
    """Why a constraint should hold. Where two disagree, the earlier one wins."""

    REQUIRED = 0
    """The model fails otherwise."""
    LIKELY = 1
    """A branch or a loop's body fails otherwise, if it runs."""
    INTENDED = 2
    """The model runs otherwise, but not as it is meant to: one of two sizes that broadcast would be 1."""
    MEANT = 3
    """It is how such an input is used: a decoder's mask covers its cache and its new tokens."""
    DECLARED = 4
    """A dimension's name says so."""


@dataclass(frozen=True)
class Constraint:
    relation: Relation
    left: Dim
    right: Dim
    strength: Strength = Strength.REQUIRED
    when: Flags = frozenset()
    """The flag settings under which its branch runs."""
    node: str = field(default="", compare=False)
    """The node that asks for it, as a message names it."""

    @functools.cached_property
    def symbols(self) -> frozenset[str]:
        return names_in(self.left) | names_in(self.right)

    def holds(self, sizes: Assignment) -> Any:
        left, right = value_of(self.left, sizes), value_of(self.right, sizes)
        if self.relation is Relation.AT_MOST:
            return left <= right
        if self.relation is Relation.BROADCASTS:
            return (left == right) | (left == 1) | (right == 1)
        return left == right


def name_of(dim: Dim) -> str:
    """The symbol that a dimension is; empty if it is a number, an unknown or an expression."""
    return dim.atom.name if isinstance(dim, Expr) and dim.atom and dim.atom.kind == "symbol" else ""


def names_in(dim: Dim) -> frozenset[str]:
    return frozenset(leaf.name for leaf in symbols(dim))


def size_of(dim: Dim, sizes: Sizes) -> int:
    return int(value_of(dim, sizes))


_FUNCTIONS: dict[str, Callable[[Any, Any], Any]] = {
    "div": lambda a, b: np.floor(a / np.where(b == 0, np.inf, b)),
    "min": np.minimum,
    "max": np.maximum,
    "broadcast": lambda a, b: np.where(a == 1, b, a),
}


def value_of(dim: Dim, sizes: Assignment) -> Any:
    """It counts in floats, which are exact for any size that fits in memory and do not wrap around beyond."""

    def factor(atom: Atom) -> Any:
        return _FUNCTIONS[atom.kind](*(value_of(arg, sizes) for arg in atom.args)) if atom.args else sizes[atom.name]

    total: Any = 0.0
    for monomial, k in terms_of(dim).items():
        term: Any = float(k)
        for atom in monomial:
            term = term * factor(atom)
        total = total + term
    return total
