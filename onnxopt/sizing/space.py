"""A model's dynamic dimensions with their constraints, and the sizes that commands ask of them."""

from __future__ import annotations

import enum
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from onnxopt.sizing.constraints import (
    Constraint,
    Flags,
    Relation,
    Sizes,
    Strength,
    name_of,
    names_in,
    size_of,
    value_of,
)
from onnxopt.sizing.solver import REACH, Solver
from onnxopt.symbolic import Dim, Expr, symbol


class Role(enum.IntEnum):
    """What a dimension counts. The earlier ones are chosen first."""

    BATCH = enum.auto()
    NEW = enum.auto()
    """The tokens that a step adds to a cache."""
    SIDE = enum.auto()
    """An image's height or width."""
    LENGTH = enum.auto()
    PAST = enum.auto()
    """The tokens in a cache, which may be none."""


_TYPICAL = {Role.BATCH: 1, Role.NEW: 1, Role.SIDE: 224, Role.LENGTH: 128, Role.PAST: 512}
_SMALL = {Role.BATCH: 1, Role.NEW: 1, Role.SIDE: 64, Role.LENGTH: 16, Role.PAST: 16}
_LEAST = {Role.BATCH: 1, Role.NEW: 1, Role.SIDE: 64, Role.LENGTH: 1, Role.PAST: 0}
_GREATEST = {Role.BATCH: 8, Role.NEW: 128, Role.SIDE: 640, Role.LENGTH: 512, Role.PAST: 2048}
_TYPICAL_BYTES, _SMALL_BYTES = 1 << 28, 1 << 25  # of the largest tensor
_FEW_TOKENS = 3
_GUESSES = ((224, 64), (256, 512), (48, 256), (640, 4000), (512, 16000), (3, 3), (1, 1))
"""Sides and lengths for a model whose needs inference cannot see, as it cannot inside an unknown operator."""


@dataclass(frozen=True)
class Accepted:
    """The sizes of one dimension that the graph allows while the others have their example sizes."""

    least: int
    greatest: int | None
    """None where the graph sets no limit."""
    step: int | None
    """None where the sizes are not evenly spaced."""
    equals: str | None = None
    """The expression of other dimensions that it follows, if it does."""


@dataclass(frozen=True)
class SizeSpace:
    roles: Mapping[str, Role] = field(default_factory=dict)
    """Every symbol, in the order of the inputs."""
    constraints: Sequence[Constraint] = ()
    tensor_bytes: Sequence[Dim] = ()
    flags: Mapping[str, bool] = field(default_factory=dict)
    """The inputs that choose a branch, as they are set."""
    cache_flags: Flags = frozenset()
    """The settings under which the model reads its cache. Under others the cache is best empty."""

    @functools.cached_property
    def active(self) -> list[Constraint]:
        """The constraints of the branches that the flags take, the strongest first."""
        found = (each for each in self.constraints if each.when <= self.flags.items())
        return sorted(found, key=lambda each: each.strength)

    @functools.cached_property
    def definitions(self) -> dict[str, Dim]:
        """The symbols that equal an expression of others. Each reads only undefined symbols and earlier ones."""
        found: dict[str, Dim] = {}
        sources: dict[str, frozenset[str]] = {}
        places = {name: (role, index) for index, (name, role) in enumerate(self.roles.items())}
        for each in (each for each in self.active if each.relation is Relation.EQUAL):
            sides = [(name_of(a), b) for a, b in ((each.left, each.right), (each.right, each.left))]
            for name, dim in sorted((side for side in sides if side[0]), key=lambda s: places[s[0]], reverse=True):
                read = names_in(dim).union(*(sources.get(other, ()) for other in names_in(dim)))
                if name not in found and name not in read:
                    sources = {other: own | read if name in own else own for other, own in sources.items()}
                    found[name], sources[name] = dim, read
                    break
        return {name: found[name] for name in sorted(found, key=lambda name: len(sources[name]))}

    def with_role(self, role: Role) -> list[str]:
        return [name for name, own in self.roles.items() if own is role]

    def consistent_with(self, sizes: Sizes, flags: Mapping[str, bool] = {}) -> SizeSpace:
        """The space with a valid sample's flags, and without the constraints that its sizes violate."""
        space = self.with_flags(flags)
        disproved = set(space._violated(sizes))
        return replace(space, constraints=[each for each in self.constraints if each not in disproved])

    def with_flags(self, flags: Mapping[str, bool]) -> SizeSpace:
        return replace(self, flags={**self.flags, **flags})

    def conflict(self, sizes: Sizes) -> Constraint | None:
        """The first requirement that these sizes break. They need not be complete."""
        return next((each for each in self._violated(sizes) if each.strength is Strength.REQUIRED), None)

    def _violated(self, sizes: Sizes) -> Iterator[Constraint]:
        return (each for each in self.active if each.symbols <= sizes.keys() and not each.holds(sizes))

    def near(self, preferred: Sizes, fixed: Mapping[str, int] = {}, unlike: Mapping[str, int] = {}) -> dict[str, int]:
        """The sizes nearest to the preferred ones that suit the fixed ones. If none do, running the model fails."""
        wanted = {name: preferred.get(name, _SMALL[role]) for name, role in self.roles.items()}
        if not self._reads_cache():
            wanted |= dict.fromkeys(self.with_role(Role.PAST), 0)
        order = sorted(wanted, key=lambda name: (name in self.definitions, self.roles[name]))
        solver = Solver(self.active, self.definitions, self.with_role(Role.PAST))
        solved = solver.solve(fixed, {name: wanted[name] for name in order}, unlike) or {}
        return {**preferred, **wanted, **fixed, **solved}

    def derived(self, sizes: Mapping[str, Any]) -> dict[str, Any]:
        """The sizes, with each defined symbol worked out from the others."""
        found = dict(sizes)
        for name, dim in self.definitions.items():
            if names_in(dim) <= found.keys():
                found[name] = value_of(dim, found)
        return found

    def typical(self, fixed: Mapping[str, int] = {}) -> dict[str, int]:
        """Sizes to time and plan for: a batch of one, a short text, a small image, one token after a long cache."""
        return self._within(_TYPICAL_BYTES, _TYPICAL, fixed)

    def candidates(self, fixed: Mapping[str, int] = {}, typical: bool = False) -> Iterator[dict[str, int]]:
        """Sizes to try in turn: the typical ones if asked for, small ones, and guesses in case the model fails."""
        solutions = [(_SMALL_BYTES, _SMALL)]
        if typical:
            solutions.insert(0, (_TYPICAL_BYTES, _TYPICAL))
        guesses = [(_TYPICAL_BYTES, _SMALL | {Role.SIDE: side, Role.LENGTH: length}) for side, length in _GUESSES]
        return _distinct(self._within(budget, sizes, fixed) for budget, sizes in solutions + guesses)

    def others(self, sizes: Sizes) -> Iterator[dict[str, int]]:
        """Variations of some valid sizes, the largest changes first. Neighbouring lengths change by different steps."""
        lengths = [name for name, role in self.roles.items() if role is not Role.BATCH and name in sizes]
        batches = {name: _other_batch(sizes[name]) for name in self.with_role(Role.BATCH) if name in sizes}
        changes = [{name: sizes[name] + step * (1 + i % 3) for i, name in enumerate(lengths)} for step in (5, 32)]
        changes += [{name: 2 * sizes[name] for name in lengths}]
        changes += [{name: sizes[name] + 32} for name in reversed(lengths) if name not in self.definitions][:3]
        targets = ({**batch, **change} for batch in (batches, {}) for change in (*changes, {}))
        found = (self.near({**sizes, **target}, unlike={name: sizes[name] for name in target}) for target in targets)
        return (other for other in _distinct(found) if other != sizes)

    def first_steps(self, sizes: Sizes) -> list[dict[str, int]]:
        """An empty cache, with a few new tokens or as many as now. None for a model that takes no cache."""
        empty = dict.fromkeys(self.with_role(Role.PAST), 0)
        targets = (dict.fromkeys(self.with_role(Role.NEW), _FEW_TOKENS), {}) if empty else ()
        return [self.near({**sizes, **empty, **target}) for target in targets]

    def switched(self, sizes: Sizes, flags: Mapping[str, bool]) -> dict[str, int]:
        """The nearest sizes under other flags: a cache for the branch that reads one, and a text for the other."""
        space = self.with_flags(flags)
        if space._reads_cache():
            target = {name: sizes.get(name) or _SMALL[Role.PAST] for name in self.with_role(Role.PAST)}
        else:
            target = {name: max(sizes.get(name, 1), _FEW_TOKENS) for name in self.with_role(Role.NEW)}
        return space.near({**sizes, **target})

    def _reads_cache(self) -> bool:
        return self.cache_flags <= self.flags.items()

    def span(self, sizes: Sizes, fixed: Mapping[str, int] = {}) -> tuple[dict[str, int], dict[str, int]]:
        """The least and the greatest sizes of a useful range around these."""
        below = [Constraint(Relation.AT_MOST, symbol(name), size) for name, size in sizes.items()]
        above = [Constraint(Relation.AT_MOST, size, symbol(name)) for name, size in sizes.items()]
        return self._end(_LEAST, below, sizes, fixed), self._end(_GREATEST, above, sizes, fixed)

    def _end(self, by_role: Mapping[Role, int], side: list[Constraint], sizes: Sizes, fixed: Sizes) -> dict[str, int]:
        """One end of a range, on the given side of the sizes. Where the solver finds none, it is those sizes."""
        narrowed = replace(self, constraints=[*self.constraints, *side])
        found = narrowed._by_role(by_role, fixed)
        return dict(sizes) if narrowed.conflict(found) else found

    def accepted(self, name: str, sizes: Sizes) -> Accepted:
        """A cache and its new tokens share their limit, so each is tested with the other at its least."""
        sharing = {other: _LEAST[role] for role in (Role.NEW, Role.PAST) for other in self.with_role(role)}
        tried = np.arange(0 if self.roles[name] is Role.PAST else 1, max(REACH, 2 * sizes[name]) + 1, dtype=np.float64)
        trial = self.derived({**sizes, **sharing, name: tried})
        holds = np.ones(tried.shape, bool)
        for each in self.active:
            if each.strength is Strength.REQUIRED:
                holds &= each.holds(trial)
        if name in self.definitions or not holds.any():
            follows = self.definitions.get(name)
            return Accepted(sizes[name], sizes[name], 1, str(follows) if isinstance(follows, Expr) else None)
        found = tried[holds].astype(int)
        steps = np.unique(np.diff(found)) if found.size > 1 else np.ones(1, int)
        is_open = found[-1] + steps.max() > tried[-1]
        return Accepted(int(found[0]), None if is_open else int(found[-1]), int(steps[0]) if steps.size == 1 else None)

    def _within(self, budget: int, by_role: Mapping[Role, int], fixed: Sizes) -> dict[str, int]:
        """The sizes by role, halved for as long as that brings the largest tensor nearer to the budget."""
        sizes = self._by_role(by_role, fixed)
        while (largest := self._largest(sizes)) > budget:
            by_role = {role: max(size // 2, 1) for role, size in by_role.items()}
            if self._largest(smaller := self._by_role(by_role, fixed)) >= largest:
                break
            sizes = smaller
        return sizes

    def _largest(self, sizes: Sizes) -> int:
        return max((size_of(dim, sizes) for dim in self.tensor_bytes), default=0)

    def _by_role(self, by_role: Mapping[Role, int], fixed: Sizes) -> dict[str, int]:
        preferred = {name: by_role[role] for name, role in self.roles.items()}
        return self.near(preferred | self._square({**preferred, **fixed}, fixed), fixed)

    def _square(self, sizes: Sizes, fixed: Sizes) -> dict[str, int]:
        """The nearest square image. A fixed number of patches would otherwise be met by a long, thin one."""
        sides = [name for name in self.with_role(Role.SIDE) if name not in fixed and name not in self.definitions]
        if len(sides) < 2:
            return {}
        tried = np.arange(1, REACH, dtype=np.float64)
        for each in self.active:
            if each.strength is Strength.REQUIRED and not each.symbols.isdisjoint(sides):
                holds = each.holds(self.derived({**sizes, **dict.fromkeys(sides, tried)}))
                tried = tried[np.broadcast_to(holds, tried.shape)]
        return dict.fromkeys(sides, int(tried[abs(tried - sizes[sides[0]]).argmin()])) if tried.size else {}


def _other_batch(size: int) -> int:
    return 2 if size == 1 else size + 5


def _distinct(candidates: Iterable[dict[str, int]]) -> Iterator[dict[str, int]]:
    seen = []
    for candidate in candidates:
        if candidate not in seen:
            seen.append(candidate)
            yield candidate
