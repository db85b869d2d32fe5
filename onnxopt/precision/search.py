"""One search for every lower precision: the cheapest choice of forms whose error stays inside the bound.

A site is a node or a group of nodes that takes one precision. Its forms are numbered by level, from the fastest at 0
to the original at the top, such as int8, int8 with a step for each row, and fp32. Each starts at its fastest.

1. While a trial exceeds the bound, sites climb. Errors add up, roughly, so each move is the one that removes the most
   of the worst output's error for its cost, and the moves go on until the sum should pass. If the errors of single
   sites are not available, all sites go to the top.
2. Moves are then taken back while the trials still pass: halves of them, then quarters, and so on.
"""

from __future__ import annotations

import abc
from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from onnxopt.graph import Array

Levels = tuple[int, ...]
_AIM = 0.92  # of the bound, since the sum is only an estimate
_ROUNDS_BEFORE_HALVING_AIM = 4


class Move(NamedTuple):
    site: int
    level: int


class Problem(abc.ABC):
    heights: Sequence[int]
    """Each site's top level."""

    @abc.abstractmethod
    def trial(self, levels: Levels) -> Array:
        """For each output, its error divided by the allowed error. At most 1 passes."""

    @abc.abstractmethod
    def may_refine(self, errors: Array, trials: int) -> bool:
        """Whether to try taking more moves back, after so many tries and at these errors."""

    def errors_by_site(self) -> Sequence[Array] | None:
        """For each site, the errors that it causes by itself, as [levels, outputs], or None if they do not add up.

        They are positive below the top level.
        """
        return None

    def cost_of(self, move: Move, levels: Sequence[int]) -> float:
        """What the move adds to the cost, which is negative if the site is faster unquantized."""
        return 1


def fastest(problem: Problem) -> Levels:
    return _without_slowdowns(problem, (0,) * len(problem.heights))


def search(problem: Problem) -> Levels:
    """All sites are at the top if nothing less passes."""
    start = fastest(problem)
    moves: list[Move] = []
    levels, rounds = start, 0
    while (errors := problem.trial(levels)).max(initial=0) > 1 and levels != tuple(problem.heights):
        if (site_errors := problem.errors_by_site()) is None:
            moves = [Move(site, top) for site, top in enumerate(problem.heights)]
        else:
            aim = _AIM / 2 ** max(rounds - _ROUNDS_BEFORE_HALVING_AIM, 0)
            chosen = list(_climb(problem, levels, errors, site_errors, aim))
            moves = [*reversed(chosen), *moves]  # what was chosen last is taken back first
        levels, rounds = _after(problem, start, moves), rounds + 1
    return _take_back(problem, start, moves, errors) if moves and errors.max(initial=0) <= 1 else levels


def _after(problem: Problem, start: Levels, moves: Sequence[Move]) -> Levels:
    levels = list(start)
    for site, level in moves:
        levels[site] = max(levels[site], level)
    return _without_slowdowns(problem, levels)


def _without_slowdowns(problem: Problem, given: Sequence[int]) -> Levels:
    """Restore the original precision wherever that is faster. One change can make it so for its neighbours."""
    levels, tops = list(given), [Move(site, top) for site, top in enumerate(problem.heights)]
    while move := next((m for m in tops if levels[m.site] < m.level and problem.cost_of(m, levels) < 0), None):
        levels[move.site] = move.level
    return tuple(levels)


def _climb(
    problem: Problem, start: Levels, measured: Array, site_errors: Sequence[Array], aim: float
) -> Iterator[Move]:
    levels = list(start)
    predicted = np.sum([errors[level] for errors, level in zip(site_errors, levels, strict=True)], 0)
    correction = measured / predicted

    def worth(move: Move, output: int) -> float:
        errors = site_errors[move.site][:, output]
        return float(errors[levels[move.site]] - errors[move.level]) / max(problem.cost_of(move, levels), 1e-12)

    while (expected := predicted * correction).max() > aim and levels != list(problem.heights):
        worst = int(expected.argmax())
        possible = [
            Move(site, up) for site, top in enumerate(problem.heights) for up in range(levels[site] + 1, top + 1)
        ]
        yield (best := max(possible, key=lambda move: worth(move, worst)))
        predicted = predicted + site_errors[best.site][best.level] - site_errors[best.site][levels[best.site]]
        levels[best.site] = best.level


def _take_back(problem: Problem, start: Levels, moves: list[Move], errors: Array) -> Levels:
    batches, trials = deque([moves[: len(moves) // 2], moves[len(moves) // 2 :]]), 0
    while batches and problem.may_refine(errors, trials):
        batch = batches.popleft()
        dropped = set(batch)
        fewer = [move for move in moves if move not in dropped]
        if (found := problem.trial(_after(problem, start, fewer))).max(initial=0) <= 1:
            moves, errors = fewer, found
        elif len(batch) > 1:
            batches += [batch[: len(batch) // 2], batch[len(batch) // 2 :]]
        trials += 1
    return _after(problem, start, moves)
