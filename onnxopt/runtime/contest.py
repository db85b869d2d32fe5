"""Several runners timed against each other on one feed, as a function for a child process to call."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from onnxopt.runtime.isolation import notify
from onnxopt.runtime.runner import Feed, Outputs, RunError, Runner
from onnxopt.runtime.timing import Latency, measure

Loader: TypeAlias = Callable[[], Runner]
"""Must be picklable, as a functools.partial of a runner's class is."""


@dataclass(frozen=True)
class Entry:
    """How one runner did, or else the `problem` that kept it from running."""

    problem: str | None = None
    load_seconds: float = 0.0
    outputs: Outputs | None = None
    latency: Latency | None = None
    layers: Sequence[tuple[str, str, float]] = ()


def contest(loaders: Sequence[Loader], feed: Feed, seconds: float, profile: bool = False) -> list[Entry]:
    entries, runners = [], {}
    with contextlib.ExitStack() as stack:
        for index, load in enumerate(loaders):
            notify("Loading")
            start = time.perf_counter()
            try:
                runner = stack.enter_context(load())
                entries.append(Entry(None, time.perf_counter() - start, runner.run(feed)))
                runners[index] = runner
            except RunError as error:
                entries.append(Entry(str(error)))
        latencies = measure([runner.timer(feed) for runner in runners.values()], seconds) if runners else []
        for (index, runner), latency in zip(runners.items(), latencies, strict=True):
            entries[index] = replace(entries[index], latency=latency, layers=runner.profile(feed) if profile else ())
    return entries
