"""One search for every lower precision: the cheapest choice of forms whose error stays inside the bound.

Each site has a ladder of forms, from the fastest at level 0 up to the one that it came with. All start at 0.

1. While a trial exceeds the bound, sites climb. Errors add up, roughly, so each move is the one that removes the most
   of the worst output's error for its cost, and the moves go on until the sum should pass. Where errors cannot be told
   apart, all sites go to the top.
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
_PATIENT_ROUNDS = 4  # after which each round aims lower


class Move(NamedTuple):
    site: int
    level: int


class Problem(abc.ABC):
    heights: Sequence[int]
    """Each site's top level."""

    @abc.abstractmethod
    def trial(self, levels: Levels) -> Array:
        """For each output, its error as a share of what it may have."""

    @abc.abstractmethod
    def may_refine(self, errors: Array, trials: int) -> bool:
        """Whether to try taking more moves back, after so many tries and at these errors."""

    def blame(self) -> Sequence[Array] | None:
        """For each site, the errors that it causes by itself, as [levels, outputs]. None if they do not add up."""
        return None

    def cost_of(self, move: Move, levels: Sequence[int]) -> float:
        """What the move adds to the cost, which is negative if the site is faster unquantized."""
        return 1


def fastest(problem: Problem) -> Levels:
    return _without_losses(problem, (0,) * len(problem.heights))


def search(problem: Problem) -> Levels:
    """All sites are at the top if nothing less passes."""
    start = fastest(problem)
    moves: list[Move] = []
    levels, rounds = start, 0
    while (errors := problem.trial(levels)).max(initial=0) > 1 and levels != tuple(problem.heights):
        if (blame := problem.blame()) is None:
            moves = [Move(site, top) for site, top in enumerate(problem.heights)]
        else:
            aim = _AIM / 2 ** max(rounds - _PATIENT_ROUNDS, 0)
            moves = [*_climb(problem, levels, errors, blame, aim)][::-1] + moves  # the least needed come first
        levels, rounds = _after(problem, start, moves), rounds + 1
    return _take_back(problem, start, moves, errors) if moves and errors.max(initial=0) <= 1 else levels


def _after(problem: Problem, start: Levels, moves: Sequence[Move]) -> Levels:
    levels = list(start)
    for site, level in moves:
        levels[site] = max(levels[site], level)
    return _without_losses(problem, levels)


def _without_losses(problem: Problem, given: Sequence[int]) -> Levels:
    """The same levels, but with each site at the top that costs less there, as it may once its neighbours are."""
    levels, tops = list(given), [Move(site, top) for site, top in enumerate(problem.heights)]
    while move := next((m for m in tops if levels[m.site] < m.level and problem.cost_of(m, levels) < 0), None):
        levels[move.site] = move.level
    return tuple(levels)


def _climb(problem: Problem, start: Levels, measured: Array, blame: Sequence[Array], aim: float) -> Iterator[Move]:
    levels = list(start)
    predicted = np.sum([errors[level] for errors, level in zip(blame, levels, strict=True)], 0)
    correction = measured / predicted

    def worth(move: Move, output: int) -> float:
        errors = blame[move.site][:, output]
        return float(errors[levels[move.site]] - errors[move.level]) / max(problem.cost_of(move, levels), 1e-12)

    while (expected := predicted * correction).max() > aim and levels != list(problem.heights):
        worst = int(expected.argmax())
        possible = [
            Move(site, up) for site, top in enumerate(problem.heights) for up in range(levels[site] + 1, top + 1)
        ]
        yield (best := max(possible, key=lambda move: worth(move, worst)))
        predicted = predicted + blame[best.site][best.level] - blame[best.site][levels[best.site]]
        levels[best.site] = best.level


def _take_back(problem: Problem, start: Levels, moves: list[Move], errors: Array) -> Levels:
    runs, trials = deque([moves[: len(moves) // 2], moves[len(moves) // 2 :]]), 0
    while runs and problem.may_refine(errors, trials):
        run = runs.popleft()
        dropped = set(run)
        fewer = [move for move in moves if move not in dropped]
        if (found := problem.trial(_after(problem, start, fewer))).max(initial=0) <= 1:
            moves, errors = fewer, found
        elif len(run) > 1:
            runs += [run[: len(run) // 2], run[len(run) // 2 :]]
        trials += 1
    return _after(problem, start, moves)
