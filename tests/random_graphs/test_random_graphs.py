"""A seeded sample of the random graphs. `make fuzz` runs 20,000."""

import contextlib
import hashlib
import itertools
import os
import subprocess
import sys
from concurrent.futures.process import BrokenProcessPool

import numpy as np
import pytest

from tests.examples import MODELS
from tests.random_graphs.cases import Case, generate
from tests.random_graphs.draft import RUNS
from tests.random_graphs.sandbox import Sandbox, reports
from tests.random_graphs.trial import Examination, Unrunnable, optimize, trials
from tests.support import parse

BATCH = 25


def runnable(seeds):
    for seed in seeds:
        with contextlib.suppress(Unrunnable):
            yield seed, Examination(generate(seed))


@pytest.fixture(scope="module")
def sandbox():
    with Sandbox() as shared:
        yield shared


@pytest.mark.parametrize("start", range(0, 600, BATCH))
def test_never_wrong_never_costlier_and_stable(start, sandbox):
    found = {seed: report for seed in range(start, start + BATCH) if (report := sandbox.examine(seed))}
    assert len(found) > BATCH // 2
    assert {seed: report.faults for seed, report in found.items() if report.faults} == {}


@pytest.mark.parametrize(("parts", "runs"), [("x, x", RUNS + 1), ("first, column", RUNS)])
def test_an_empty_feed_counts_unless_it_makes_a_concat_invalid(parts, runs):
    model = parse(f"""g (float[1,N] x) => (float[?,?] y) <int64[1] zero = {{0}}, int64[1] one = {{1}}> {{
        first = Slice(x, zero, one, one)
        column = Transpose(x)
        y = Concat<axis = 0>({parts})
    }}""")
    feeds = [{"x": np.ones((1, size), np.float32)} for size in (5, 1, 4, 0)]
    assert len(Examination(Case(model, feeds)).case.feeds) == runs


def test_the_sandbox_outlives_its_process(sandbox):
    with pytest.raises(BrokenProcessPool):
        sandbox.call(os._exit, 1)
    assert sandbox.call(abs, -2) == 2


def test_several_processes_give_the_same_reports_in_order(sandbox):
    with contextlib.closing(reports(start=5, jobs=2)) as stream:
        assert list(itertools.islice(stream, 4)) == [(seed, sandbox.examine(seed)) for seed in range(5, 9)]


def digest():
    results = (optimize(found.case.model, trial)[0] for seed, found in runnable(range(100)) for trial in trials(seed))
    return hashlib.sha256(b"".join(result.SerializeToString() for result in results)).hexdigest()


def test_the_same_bytes_under_any_hash_seed():
    command = [sys.executable, "-c", f"from {__name__} import digest; print(digest())"]
    runs = [
        subprocess.check_output(command, cwd=MODELS.parent, env={**os.environ, "PYTHONHASHSEED": seed}, text=True)
        for seed in ("1", "2")
    ]
    assert {run.strip() for run in runs} == {digest()}
