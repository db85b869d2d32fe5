"""One search for every lower precision: the cheapest choice of forms whose error stays inside the bound.

A site is a node or a group of nodes that takes one precision. Its forms are numbered by level, from the fastest at 0
to the original at the top, such as int8, int8 with a step for each row, and fp32. Each starts at its fastest.

1. After a near miss, a few moves that cost next to nothing may be enough, and spare measuring each site's error.
2. While a trial exceeds the bound, sites climb. Errors add up, roughly, so each move is the one that removes the most
   of the worst output's error for its cost, and the moves go on until the sum should pass. If the errors of single
   sites are not available, all sites go to the top.
3. Sites then descend into what is left of the bound, by the moves that save the most cost for their error. A trial
   that fails raises the estimated errors of the sites that it moved. Without such estimates, or with all sites at the
   top, the moves are taken back while the trials still pass: halves of them, then quarters, and so on.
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
_NEAR_MISS = 2  # times the allowed error


class Move(NamedTuple):
    site: int
    level: int


class Costs:
    heights: Sequence[int]
    """Each site's top level."""

    @property
    def starts(self) -> Levels:
        """Each site's level at first. Lower ones are for `search_below_starts`."""
        return (0,) * len(self.heights)

    def cost_of(self, move: Move, levels: Sequence[int]) -> float:
        """What a move up or down adds to the cost."""
        return 1


class Problem(Costs, abc.ABC):
    least_gain: float = 0
    """The least fall of the cost that is worth a trial."""

    @abc.abstractmethod
    def trial(self, levels: Levels) -> Array:
        """For each output, its error divided by the allowed error. At most 1 passes."""

    @abc.abstractmethod
    def may_refine(self, trials: int) -> bool:
        """Whether to try a cheaper choice, after so many tries."""

    def errors_by_site(self) -> Sequence[Array] | None:
        """For each site, the errors that it causes by itself, as [levels, outputs], or None if they do not add up.

        They are positive below the top level.
        """
        return None

    def cheap_moves(self, levels: Levels) -> Sequence[Move]:
        """Moves that should lower the error, and that cost too little to be worth choosing among."""
        return ()


def fastest(problem: Costs) -> Levels:
    return _without_slowdowns(problem, problem.starts)


def search_below_starts(problem: Problem, found: Levels) -> Levels:
    """Spend what a finished search has left of the bound on the levels below the starts."""
    if not any(problem.starts) or found == tuple(problem.heights) or not (site_errors := problem.errors_by_site()):
        return found
    return _descend(problem, found, (0,) * len(found), site_errors)


def search(problem: Problem) -> Levels:
    """All sites are at the top if nothing less passes."""
    start = fastest(problem)
    if (cheap := problem.cheap_moves(start)) and 1 < problem.trial(start).max() <= _NEAR_MISS:
        safer = _after(problem, start, cheap)
        if problem.trial(safer).max() <= 1:
            return safer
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
    if not moves or errors.max(initial=0) > 1:
        return levels
    if (site_errors := problem.errors_by_site()) is None or levels == tuple(problem.heights):
        return _take_back(problem, start, moves)
    return _descend(problem, levels, problem.starts, site_errors)


def _after(problem: Problem, start: Levels, moves: Sequence[Move]) -> Levels:
    levels = list(start)
    for site, level in moves:
        levels[site] = max(levels[site], level)
    return _without_slowdowns(problem, levels)


def _without_slowdowns(problem: Costs, given: Sequence[int]) -> Levels:
    """Restore the original precision wherever that is faster. One change can make it so for its neighbours."""
    levels, tops = list(given), [Move(site, top) for site, top in enumerate(problem.heights)]
    while move := next((m for m in tops if levels[m.site] < m.level and problem.cost_of(m, levels) < 0), None):
        levels[move.site] = move.level
    return tuple(levels)


def _predicted(site_errors: Sequence[Array], levels: Sequence[int]) -> Array:
    return np.asarray(np.sum([errors[level] for errors, level in zip(site_errors, levels, strict=True)], 0))


def _climb(
    problem: Problem, start: Levels, measured: Array, site_errors: Sequence[Array], aim: float
) -> Iterator[Move]:
    levels = list(start)
    predicted = _predicted(site_errors, levels)
    correction = measured / predicted

    def worth(move: Move, output: int) -> float:
        """Error that goes beyond the aim is worth nothing, so that a small excess buys no large move."""
        errors = site_errors[move.site][:, output]
        removed = errors[levels[move.site]] - errors[move.level]
        excess = predicted[output] - aim / correction[output]
        return float(min(removed, excess)) / max(problem.cost_of(move, levels), 1e-12)

    while (expected := predicted * correction).max() > aim and levels != list(problem.heights):
        worst = int(expected.argmax())
        possible = [
            Move(site, up) for site, top in enumerate(problem.heights) for up in range(levels[site] + 1, top + 1)
        ]
        yield (best := max(possible, key=lambda move: worth(move, worst)))
        predicted = predicted + site_errors[best.site][best.level] - site_errors[best.site][levels[best.site]]
        levels[best.site] = best.level


def _descend(problem: Problem, levels: Levels, lowest: Levels, site_errors: Sequence[Array]) -> Levels:
    measured = problem.trial(levels)
    correction, trials = measured / _predicted(site_errors, levels), 0
    estimates = [errors * correction for errors in site_errors]
    while problem.may_refine(trials) and (lower := _cheaper(problem, levels, lowest, measured, estimates)):
        found = problem.trial(lower)
        if found.max() <= 1:
            levels, measured = lower, found
        else:
            expected_rise = _predicted(estimates, lower) - _predicted(estimates, levels)
            surprise = np.maximum((found - measured) / np.maximum(expected_rise, 1e-12), 1)
            estimates = [
                each * surprise if a != b else each for each, a, b in zip(estimates, levels, lower, strict=True)
            ]
        trials += 1
    return levels


def _cheaper(
    problem: Problem, start: Levels, lowest: Levels, measured: Array, estimates: Sequence[Array]
) -> Levels | None:
    """Lower levels that should still pass, if they would gain enough."""
    levels, expected, gain = list(start), measured, 0.0

    def rise(move: Move) -> Array:
        return np.asarray(estimates[move.site][move.level] - estimates[move.site][levels[move.site]])

    def worth(move: Move) -> float:
        if ((expected + rise(move)) > np.maximum(_AIM, measured)).any():
            return 0
        return -problem.cost_of(move, levels) / max(float(rise(move).max()), 1e-12)

    while possible := [Move(site, down) for site, level in enumerate(levels) for down in range(lowest[site], level)]:
        if worth(best := max(possible, key=worth)) <= 0:
            break
        expected, gain = expected + rise(best), gain - problem.cost_of(best, levels)
        levels[best.site] = best.level
    return tuple(levels) if gain > problem.least_gain else None


def _take_back(problem: Problem, start: Levels, moves: list[Move]) -> Levels:
    batches, trials = deque([moves[: len(moves) // 2], moves[len(moves) // 2 :]]), 0
    while batches and problem.may_refine(trials):
        batch = batches.popleft()
        dropped = set(batch)
        fewer = [move for move in moves if move not in dropped]
        if problem.trial(_after(problem, start, fewer)).max(initial=0) <= 1:
            moves = fewer
        elif len(batch) > 1:
            batches += [batch[: len(batch) // 2], batch[len(batch) // 2 :]]
        trials += 1
    return _after(problem, start, moves)
