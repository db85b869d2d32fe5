import itertools

import numpy as np
import pytest

from onnxopt.runtime.runner import Lap
from onnxopt.runtime.timing import MIN_ROUNDS, Latency, measure, speedup


def latency(samples):
    return Latency(0, 0, 0, 0, tuple(samples))


def test_turns_rotate_after_a_warm_up():
    calls = []
    timers = [lambda name=name: calls.append(name) or Lap(0.01, 0.004) for name in "ab"]
    first, _ = measure(timers, 0)
    assert "".join(calls) == "ab" + "abba" * (MIN_ROUNDS // 2)
    assert (first.median_ms, first.compute_ms, first.runs_per_second) == pytest.approx((10, 4, 100))


def test_pairing_cancels_drift():
    clock = itertools.count(100)
    slow, quick = measure([lambda: Lap(2 * next(clock)), lambda: Lap(next(clock))], 0)
    result = speedup(slow, quick)
    assert result.measurable and 1.97 < result.low < 2 < result.high < 2.03


def test_the_interval_is_the_sign_tests():
    result = speedup(latency(range(1, 21)), latency([1] * 20))
    assert (result.low, result.ratio, result.high) == (6, 10.5, 15)


def test_noise_is_rarely_taken_for_a_difference():
    rng = np.random.default_rng(0)
    alarms = sum(speedup(*map(latency, rng.lognormal(0, 0.3, (2, 30)))).measurable for _ in range(400))
    assert alarms <= 0.06 * 400
