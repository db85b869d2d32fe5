"""Examines seeds in another process, because ONNX Runtime answers some models by aborting."""

import collections
import contextlib
import itertools
import multiprocessing
import queue
import re
import traceback
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import NamedTuple

import onnx

from tests.random_graphs.cases import generate
from tests.random_graphs.shrink import shrunk
from tests.random_graphs.trial import Examination, Fault, Unrunnable, optimize, trials

AHEAD = 16
"""The seeds that wait for each process, so that one slow graph leaves none idle."""


class Report(NamedTuple):
    fired: list[str]
    faults: list[tuple[str, str]]
    """The kind of each, and a description."""


def fault_of(examination, trial):
    try:
        examination.examine(trial)
    except Fault as fault:
        return fault
    except Exception as cause:
        frame = traceback.extract_tb(cause.__traceback__)[-1]
        return Fault("crash", f"{cause!r} in {frame.name}, line {frame.lineno}")
    return None


def text(proto):
    """In the syntax of the example-based tests."""
    return re.sub(r"((?:float|double|float16)\[[\d,]+\] \w+ =) +\{[^}]{20,}\}", r"\1 ?", onnx.printer.to_text(proto))


def explanation(case, trial, kind):
    def fails(candidate):
        try:
            fault = fault_of(Examination(candidate), trial)
        except Unrunnable:
            return False
        return fault and fault.kind == kind

    case = case if kind == "hang" else shrunk(case, fails)
    parts = [trial, fault_of(Examination(case), trial), text(case.model)]
    if kind not in ("hang", "crash"):
        parts.append(text(optimize(case.model, trial)[0].graph))
    return "".join(f"\n{part}" for part in parts)


def report_on(seed, shrink):
    """None if the original does not run."""
    try:
        examination = Examination(generate(seed))
    except Unrunnable:
        return None
    faults = []
    for trial in trials(seed):
        if fault := fault_of(examination, trial):
            details = explanation(examination.case, trial, fault.kind) if shrink else ""
            faults.append((fault.kind, f"{trial.plan.target}: {str(fault)[:200]}{details}"))
    return Report(list(examination.fired), faults)


def run_original(seed):
    Examination(generate(seed))


class Sandbox:
    def __init__(self):
        self._pool = None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self._pool:
            self._pool.shutdown()

    def call(self, function, *arguments):
        """The function's result. Raises BrokenProcessPool if it ends its process, and starts another next time."""
        self._pool = self._pool or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        try:
            return self._pool.submit(function, *arguments).result()
        except BrokenProcessPool:
            self._pool = None
            raise

    def examine(self, seed, shrink=False):
        """A report; None if the original does not run. An abort is a fault unless the original causes one too."""
        try:
            return self.call(report_on, seed, shrink)
        except BrokenProcessPool:
            pass
        try:
            self.call(run_original, seed)
        except BrokenProcessPool:
            return None
        return Report([], [("abort", "the process was aborted")])


def reports(start, jobs, shrink=False):
    """Each seed from the start on with its report, in order. Each of so many threads drives a sandbox."""
    idle = queue.SimpleQueue()

    def examine(seed):
        sandbox = idle.get()
        try:
            return seed, sandbox.examine(seed, shrink)
        finally:
            idle.put(sandbox)

    with contextlib.ExitStack() as stack:
        for _ in range(jobs):
            idle.put(stack.enter_context(Sandbox()))
        threads = ThreadPoolExecutor(jobs)
        stack.callback(threads.shutdown, cancel_futures=True)
        pending = collections.deque()
        for seed in itertools.count(start):
            pending.append(threads.submit(examine, seed))
            if len(pending) > AHEAD * jobs:
                yield pending.popleft().result()
