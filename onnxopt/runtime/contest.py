"""Several runners timed against each other on one feed."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from onnxopt.errors import OnnxoptError
from onnxopt.runtime.isolation import Child, Progress, notify
from onnxopt.runtime.runner import Feed, LayerTime, Outputs, Runner
from onnxopt.runtime.timing import SESSIONS, Latency, Schedule, Turn, summarize, take_turns

Loader: TypeAlias = Callable[[], Runner]
"""Must be picklable, as a functools.partial of a runner's class is."""


@dataclass(frozen=True)
class Entry:
    """How one runner did, or else the `problem` that kept it from running."""

    problem: str | None = None
    load_seconds: float = 0.0
    outputs: Outputs | None = None
    latency: Latency | None = None
    paired: bool = False
    """Whether it took turns with the others, so that a speedup can be given."""
    captured: bool | None = None
    notes: Sequence[str] = ()


def contest(loaders: Sequence[Loader], feed: Feed, schedule: Schedule) -> list[Entry]:
    """Time the runners in this process, loaded afresh and in another order for each session. Any failure ends it."""
    count = SESSIONS if len(loaders) > 1 else 1
    entries: dict[int, Entry] = {}
    sessions: list[list[list[Turn]]] = [[] for _ in loaders]
    for session in range(count):
        notify(f"Timing, session {session + 1} of {count}")
        order = [(session + offset) % len(loaders) for offset in range(len(loaders))]
        with contextlib.ExitStack() as stack:
            timers = []
            for index in order:
                start = time.perf_counter()
                runner = stack.enter_context(loaders[index]())
                if index not in entries:
                    seconds, outputs = time.perf_counter() - start, runner.run(feed)
                    entries[index] = Entry(None, seconds, outputs, captured=runner.captured, notes=runner.notes)
                timers.append(runner.timer(feed))
            for index, turns in zip(order, take_turns(timers, schedule.share(count)), strict=True):
                sessions[index].append(turns)
    return [replace(entries[index], latency=summarize(own), paired=count > 1) for index, own in enumerate(sessions)]


def guarded_contest(
    child: Child, loaders: Sequence[Loader], feed: Feed, schedule: Schedule, progress: Progress | None = None
) -> list[Entry]:
    """A contest in a child process, in which a failure or a crash costs only the runner that caused it.

    An error on a GPU can spoil the whole process, so after one each runner is tried alone in a new process. Those that
    work then meet again, and keep their own timings if they do not fit into memory together.
    """

    def attempt(some: Sequence[Loader]) -> list[Entry] | str:
        try:
            return child.call(contest, some, feed, schedule, progress=progress)
        except OnnxoptError as error:
            child.close()
            return str(error)

    together = attempt(loaders) if loaders else []
    if not isinstance(together, str):
        return together
    if len(loaders) == 1:
        return [Entry(together)]
    entries = [guarded_contest(child, [loader], feed, schedule, progress)[0] for loader in loaders]
    working = [index for index, entry in enumerate(entries) if not entry.problem]
    if len(working) < 2:
        return entries
    if len(working) < len(loaders):
        together = attempt([loaders[index] for index in working])
    for place, index in enumerate(working):
        if isinstance(together, str):
            note = f"It was timed alone, because the models do not run side by side: {together}"
            entries[index] = replace(entries[index], notes=[*entries[index].notes, note])
        else:
            entries[index] = together[place]
    return entries


def layer_times(loader: Loader, feed: Feed) -> list[LayerTime]:
    with loader() as runner:
        return runner.profile(feed)
