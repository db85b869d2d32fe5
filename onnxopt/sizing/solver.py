"""Sizes that satisfy constraints, as near to the preferred ones as they allow.

It is a backtracking search with forward checking. Each symbol has an array of candidates, the nearest first. As soon
as only one symbol of a constraint is open, the constraint filters that array. A required one may leave it empty,
which undoes the last choice. A weaker one is skipped if it would.
Take a decoder whose mask has the length t:

    broadcasts(t, p + s), and weaker, t == p + s          preferred: s = 1, p = 16, t = 16

s and p get their preferred sizes. That leaves t the candidates 17 and 1, and the weaker constraint keeps 17.
"""

from __future__ import annotations

import collections
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from onnxopt.sizing.constraints import Constraint, Sizes, Strength, names_in, value_of
from onnxopt.symbolic import Dim

REACH = 1 << 13
"""The candidates are the sizes below this, and as many around the preferred one."""
_FAR_REACH = 1 << 20  # for a symbol that none of those suits, such as the samples of a fixed length of sound
_MOST_DEAD_ENDS = 500
_MOST_FAR_DEAD_ENDS = 16  # after so many, the search stays within REACH, since each far one takes milliseconds
Candidates: TypeAlias = NDArray[np.float64]


class Solver:
    def __init__(
        self, constraints: Sequence[Constraint], definitions: Mapping[str, Dim], may_be_empty: Collection[str]
    ) -> None:
        """`definitions` gives what some symbols are likely to equal, which is a candidate however large it is."""
        self._definitions, self._may_be_empty = definitions, may_be_empty
        self._constraints: dict[str, list[Constraint]] = collections.defaultdict(list)
        for constraint in sorted(constraints, key=lambda each: each.strength):
            for name in constraint.symbols:
                self._constraints[name].append(constraint)

    def solve(self, fixed: Sizes, preferred: Sizes, unlike: Mapping[str, int] = {}) -> dict[str, int] | None:
        """A size for each symbol of `preferred`, the earlier ones chosen first. One of `unlike` is the last resort."""
        sizes = dict(fixed)
        dead_ends = far_dead_ends = 0
        choices: list[tuple[str, Iterator[float]]] = []
        while open_ := [name for name in preferred if name not in sizes]:
            name = self._next(open_, sizes)
            may_go_far = far_dead_ends < _MOST_FAR_DEAD_ENDS
            candidates = self._candidates(name, sizes, preferred[name], unlike.get(name), may_go_far)
            if not candidates.size:
                far_dead_ends += 1
            choices.append((name, iter(candidates)))
            while (size := next(choices[-1][1], None)) is None:
                sizes.pop(choices.pop()[0], None)
                dead_ends += 1
                if not choices or dead_ends > _MOST_DEAD_ENDS:
                    return None
            sizes[choices[-1][0]] = int(size)
        return sizes

    def _next(self, open_: Sequence[str], sizes: Sizes) -> str:
        """A symbol that the latest choice constrains goes first, so that a wrong choice fails early."""
        urgent = (name for name in open_ if name not in self._definitions and self._is_tied(name, sizes))
        defined = (name for name in open_ if self._definition(name, sizes) is not None)
        return next(defined, None) or next(urgent, open_[0])

    def _is_tied(self, name: str, sizes: Sizes) -> bool:
        """Whether the latest choice limits this symbol."""
        latest = next(reversed(list(sizes)), None)
        return any(latest in each.symbols for each in self._ready(name, sizes))

    def _ready(self, name: str, sizes: Sizes) -> list[Constraint]:
        """The constraints in which this symbol alone is open."""
        return [each for each in self._constraints[name] if all(s == name or s in sizes for s in each.symbols)]

    def _definition(self, name: str, sizes: Sizes) -> float | None:
        dim = self._definitions.get(name)
        return None if dim is None or not names_in(dim) <= sizes.keys() else float(value_of(dim, sizes))

    def _candidates(self, name: str, sizes: Sizes, preferred: int, unlike: int | None, may_go_far: bool) -> Candidates:
        ready = self._ready(name, sizes)
        lowest = 0 if preferred == 0 or name in self._may_be_empty else 1
        near = np.arange(max(preferred - REACH // 2, REACH), preferred + REACH // 2)
        pool = np.concatenate([np.arange(REACH), near, [self._definition(name, sizes) or 0]])
        found = _filtered(pool[pool >= lowest], name, sizes, ready)
        if not found.size and may_go_far:
            found = _filtered(np.arange(REACH, _FAR_REACH, dtype=np.float64), name, sizes, ready)
        is_last_resort = (found == unlike) | ((found == 0) & (preferred != 0))
        return found[np.lexsort((-found, abs(found - preferred), is_last_resort))]


def _filtered(candidates: Candidates, name: str, sizes: Sizes, constraints: Sequence[Constraint]) -> Candidates:
    for constraint in constraints:
        kept = candidates[constraint.holds({**sizes, name: candidates})]
        if kept.size or constraint.strength is Strength.REQUIRED:
            candidates = kept
    return candidates
