"""Timing in paired, interleaved rounds, so that a machine's drift and its other work hit all models alike."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onnxopt.runtime.isolation import notify
from onnxopt.runtime.runner import Lap, Timer

MIN_ROUNDS = 8  # fewer than six pairs cannot give a 95% interval
_MAX_ROUNDS = 2000
_TURN_SECONDS = 0.002  # a quicker model runs several times a turn
_MAX_LAPS_PER_TURN = 20
_WARM_UP_SHARE = 0.1
LEAST_EFFECT = 0.01  # two sessions of one model differ by this much, through the placement of their memory


@dataclass(frozen=True)
class Latency:
    median_ms: float
    p95_ms: float
    p99_ms: float
    runs_per_second: float
    samples_ms: tuple[float, ...]
    """The median of each round."""
    compute_ms: float | None = None
    """The median time on a GPU, without transfers."""


@dataclass(frozen=True)
class Speedup:
    """The median over rounds of (baseline time / this time), with its 95% confidence interval."""

    ratio: float
    low: float
    high: float

    @property
    def measurable(self) -> bool:
        return (self.low > 1 or self.high < 1) and abs(self.ratio - 1) > LEAST_EFFECT


def measure(timers: Sequence[Timer], seconds: float) -> list[Latency]:
    """After a warm-up, give each timer a turn per round, in rotating order, for about this long."""
    laps_per_turn = [_warm_up(timer, seconds * _WARM_UP_SHARE / len(timers)) for timer in timers]
    turns: list[list[list[Lap]]] = [[] for _ in timers]
    start = reported = time.perf_counter()
    for done in range(_MAX_ROUNDS):
        now = time.perf_counter()
        if done >= MIN_ROUNDS and now - start >= seconds:
            break
        if now - reported > 1:
            notify(f"Timing, round {done + 1}")
            reported = now
        for offset in range(len(timers)):
            index = (done + offset) % len(timers)
            turns[index].append([timers[index]() for _ in range(laps_per_turn[index])])
    return [_summarize(own) for own in turns]


def _warm_up(timer: Timer, seconds: float) -> int:
    """Run for a while, and say how many runs make a turn."""
    end = time.perf_counter() + seconds
    quickest = timer().latency
    while time.perf_counter() < end:
        quickest = min(quickest, timer().latency)
    return min(_MAX_LAPS_PER_TURN, math.ceil(_TURN_SECONDS / max(quickest, 1e-9)))


def _summarize(turns: list[list[Lap]]) -> Latency:
    laps = [lap for turn in turns for lap in turn]
    milliseconds = [1e3 * lap.latency for lap in laps]
    compute = [1e3 * lap.compute for lap in laps if lap.compute is not None]
    median, p95, p99 = map(float, np.percentile(milliseconds, [50, 95, 99]))
    rounds = tuple(1e3 * statistics.median(lap.latency for lap in turn) for turn in turns)
    throughput = 1e3 / statistics.fmean(milliseconds)
    return Latency(median, p95, p99, throughput, rounds, statistics.median(compute) if compute else None)


def speedup(baseline: Latency, other: Latency) -> Speedup:
    """Compare two results of one `measure`. The interval is the sign test's, which assumes no distribution."""
    ratios = sorted(a / b for a, b in zip(baseline.samples_ms, other.samples_ms, strict=True))
    count, outside, tail = len(ratios), 0, 1
    while 40 * (tail := tail + math.comb(count, outside + 1)) <= 2**count:
        outside += 1
    return Speedup(statistics.median(ratios), ratios[outside], ratios[-1 - outside])
