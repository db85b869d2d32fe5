import itertools

import numpy as np
import pytest

from onnxopt.runtime.runner import Runner, RunTime
from onnxopt.runtime.timing import Schedule, speedup, summarize, take_turns, time_models


def latency(sessions):
    """From the milliseconds of each round of each session."""
    return summarize([[[RunTime(ms / 1e3)] for ms in rounds] for rounds in sessions])


class Scripted(Runner):
    def __init__(self, lap):
        self._lap = lap

    def timed_run(self, feed):
        return self._lap()

    def execute(self, feed):
        return {}

    def profile(self, feed, runs=5):
        return []

    def close(self):
        pass


def test_turns_rotate_after_a_warm_up():
    calls = []
    timers = [lambda name=name: calls.append(name) or RunTime(0.01, 0.004, runs=2) for name in "ab"]
    first = summarize(take_turns(timers, Schedule(0, iterations=4))[:1])
    assert "".join(calls) == "ab" + "abba" * 2
    assert (first.median_ms, first.compute_ms, first.runs_per_second) == pytest.approx((10, 4, 200))


def test_pairing_cancels_drift():
    clock = itertools.count(100)
    loaders = [lambda: Scripted(lambda: RunTime(2 * next(clock))), lambda: Scripted(lambda: RunTime(next(clock)))]
    result = speedup(*(entry.latency for entry in time_models(loaders, {}, Schedule(0))))
    assert result.measurable and 1.97 < result.low < 2 < result.high < 2.03


def test_speedups_on_a_gpu_leave_the_transfers_out():
    before, after = (summarize([[[RunTime(10, compute)]]] * Schedule.sessions) for compute in (3, 1))
    assert speedup(before, after).ratio == pytest.approx(3)


def test_the_interval_is_the_sign_tests():
    result = speedup(latency([[ms] for ms in range(1, 21)]), latency([[1]] * 20))
    assert (result.low, result.ratio, result.high) == pytest.approx((6, 10.5, 15))


def test_the_luck_of_a_session_is_rarely_taken_for_a_difference():
    rng = np.random.default_rng(0)

    def load():
        luck = rng.lognormal(0, 0.2)
        return Scripted(lambda: RunTime(luck * rng.lognormal(0, 0.01)))

    timings = (time_models([load, load], {}, Schedule(0, iterations=40)) for _ in range(300))
    assert sum(speedup(a.latency, b.latency).measurable for a, b in timings) <= 0.02 * 300
