"""Runs of a model in ONNX Runtime on the CPU, as functions for a child process to call."""

from __future__ import annotations

import contextlib
import functools
import itertools
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from onnxopt import data as feeds
from onnxopt.data.generation import generate
from onnxopt.data.generator import HANG_SECONDS, InputGenerator
from onnxopt.errors import InputError
from onnxopt.runtime.chain import open_runner
from onnxopt.runtime.comparison import Tolerance, compare_outputs
from onnxopt.runtime.isolation import Child, notify
from onnxopt.runtime.ort import OrtRunner
from onnxopt.runtime.runner import Feed, Outputs, RunError

_CONFIRMING_SECONDS = 20.0
_MOST_SETTINGS = 32
_MOST_UNTIED, _MOST_UNTIED_TRIES = 6, 16


def ort_child() -> Child:
    return Child("ONNX Runtime", timeout=HANG_SECONDS)


class SampleError(RunError):
    """A model refuses a sample of the user's."""


@dataclass(frozen=True)
class Case:
    feed: Feed
    outputs: Outputs
    sizes: dict[str, int]
    generated: bool
    is_untied: bool = False
    """Whether we made axes of one name differ. TensorRT and ONNX Runtime's own rewrites take them to be equal."""


@dataclass(frozen=True)
class Recording:
    cases: list[Case]
    unstable: list[str]
    """The outputs that differed between two runs on one feed."""
    branches_not_run: Sequence[str] = ()
    refused: Sequence[str] = ()
    """A warning for each given sample that the model refuses, while it accepts another."""

    def repeatable(self, case: Case) -> Outputs:
        return {name: value for name, value in case.outputs.items() if name not in self.unstable}


def record(model: Path, generator: InputGenerator) -> Recording:
    """Feeds that the model accepts, and its outputs on them with the runtime's optimizations off."""
    with OrtRunner(model, optimize=False, custom_op_libs=generator.custom_op_libs, memory=generator.memory) as runner:
        cases, refused = _run_samples(runner, generator)
        generator = replace(generator, given=[case.feed for case in cases])
        if not cases:
            cases.append(_confirm(runner, generator, generator.candidates(), seed=0))
        elif generator.sizes and not any(generator.sizes.items() <= case.sizes.items() for case in cases):
            sizes = generator.space_around(cases[0].feed).near(cases[0].sizes, generator.sizes)
            cases.insert(0, _confirm(runner, generator, [sizes], seed=0))
        if generator.vary and not generator.keeps_sizes and all(case.sizes == cases[0].sizes for case in cases):
            cases += _at_other_sizes(runner, generator, cases[0])
        if generator.vary:
            cases += _switched(runner, generator, cases)
        unstable = (name for case in cases for name in _random_outputs(runner, case.feed, case.outputs))
        random = list(dict.fromkeys(unstable))
        return Recording([*cases, *_untied(runner, generator, cases)], random, refused=refused)


def _untied(runner: OrtRunner, generator: InputGenerator, cases: Sequence[Case]) -> list[Case]:
    """A few runs in which axes of one name differ. They start from the case with the fewest sizes of 0 or 1."""
    start = min(cases, key=lambda case: (sum(size <= 1 for size in case.sizes.values()), sum(case.sizes.values())))
    found: list[Case] = []
    for feed, sizes in itertools.islice(generator.untied_feeds(start.feed), _MOST_UNTIED_TRIES):
        notify("Running the original")
        with contextlib.suppress(RunError):
            found.append(Case(feed, runner.run_within(generator.patience, feed), sizes, generated=True, is_untied=True))
        if len(found) == _MOST_UNTIED:
            break
    return found


def _run_samples(runner: OrtRunner, generator: InputGenerator) -> tuple[list[Case], list[str]]:
    """The runs on the given samples, and a warning for each that fails. It is an error if all do."""
    cases, failures = [], []
    for feed in generator.given:
        notify("Running the original")
        try:
            cases.append(run_sample(runner, generator, feed))
        except SampleError as error:
            failures.append((feed, error))
    if failures and not cases:
        raise failures[0][1]
    return cases, [feeds.left_out(feed, error) for feed, error in failures]


def accepted_samples(model: Path, generator: InputGenerator, most: int | None = None) -> list[int]:
    """The places of the first given samples that the model accepts."""
    places = []
    with OrtRunner(model, optimize=False, custom_op_libs=generator.custom_op_libs) as runner:
        for place, feed in enumerate(generator.given):
            notify("Running the original")
            with contextlib.suppress(SampleError):
                run_sample(runner, generator, feed)
                places.append(place)
            if len(places) == most:
                break
    return places


def run_sample(runner: OrtRunner, generator: InputGenerator, feed: Feed) -> Case:
    sizes = feeds.sizes_of(generator.specs, feed)
    try:
        return Case(feed, runner.run(feed), sizes, generated=False)
    except RunError as error:
        raise SampleError(generator.conflict(sizes, feed) or str(error)) from error


def _at_other_sizes(runner: OrtRunner, generator: InputGenerator, first: Case) -> list[Case]:
    """A second size, and a first step for a model with a cache. Some models are dynamic in name only."""
    space, found = generator.space_around(first.feed), []
    has_defaults = not generator.given and any(
        spec.is_optional and spec.example is not None for spec in generator.specs
    )
    second = itertools.chain(space.others(first.sizes), [first.sizes] if has_defaults else [])
    first_step = [sizes for sizes in space.first_steps(first.sizes) if sizes != first.sizes]
    for seed, candidates in enumerate((second, first_step), 1):
        with contextlib.suppress(RunError):
            found.append(_confirm(runner, generator, candidates, seed))
    return found


def rerun(model: Path, feed: Feed, generator: InputGenerator) -> tuple[Outputs, list[str]]:
    """A model's outputs on one more feed, and the names of the random ones."""
    with OrtRunner(model, optimize=False, custom_op_libs=generator.custom_op_libs) as runner:
        outputs = runner.run_within(generator.patience, feed)
        return outputs, _random_outputs(runner, feed, outputs)


def _random_outputs(runner: OrtRunner, feed: Feed, outputs: Outputs) -> list[str]:
    notify("Running the original")
    again = compare_outputs(outputs, runner.run(feed), Tolerance(precision="fp64"))
    return [difference.output for difference in again if not difference.agrees]


def _switched(runner: OrtRunner, generator: InputGenerator, cases: Sequence[Case]) -> list[Case]:
    """The first case with its switches set otherwise, as far as the model accepts that.

    Flags are tried in every combination while they are few, since one may count only if another is set.
    """
    first = cases[0]
    switches = [spec for spec in generator.specs if spec.settings]
    singly = [[(spec, number)] for spec in switches for number in spec.settings]
    choices = [[(spec, number) for number in spec.settings] for spec in switches]
    together = itertools.product(*choices) if len(switches) > 1 else ()

    def positions(feed: Feed) -> list[object]:
        return [np.asarray(feed.get(spec.name)).tolist() for spec in switches]

    tried = [positions(case.feed) for case in cases]
    found = []
    for settings in itertools.islice(itertools.chain(singly, together), _MOST_SETTINGS):
        feed = first.feed
        for spec, number in settings:
            feed = feeds.with_setting(feed, spec, number) or feed
        if positions(feed) not in tried:
            tried.append(positions(feed))
            notify("Running the original")
            with contextlib.suppress(RunError, InputError):
                feed = _fitted_to_flags(generator, feed, first)
                outputs = runner.run_within(generator.patience, feed)
                found.append(Case(feed, outputs, feeds.sizes_of(generator.specs, feed), generated=True))
    return found


def _fitted_to_flags(generator: InputGenerator, feed: Feed, first: Case) -> Feed:
    """The feed with the sizes that its branches need, such as a cache for one and none for the other."""
    flags = generator.flags_of(feed)
    if generator.keeps_sizes or flags == generator.flags_of(first.feed):
        return feed
    sizes = generator.space_around(first.feed).switched(first.sizes, flags)
    return generate(generator.specs, sizes, like=feed)


def _confirm(runner: OrtRunner, generator: InputGenerator, candidates: Iterable[dict[str, int]], seed: int) -> Case:
    """The first of the solver's sizes at which the model runs. It is the very first, unless inference is blind."""
    failures: list[str] = []
    deadline = time.monotonic() + _CONFIRMING_SECONDS
    for sizes in candidates:
        notify("Running the original")
        try:
            feed = generate(generator.specs, sizes, seed, generator.given[0] if generator.given else None)
            return Case(feed, runner.run_within(generator.patience, feed), sizes, generated=True)
        except (RunError, InputError) as failure:
            advice = "If it needs particular inputs, give them with --inputs or --shape."
            failures.append(generator.conflict(sizes) or f"{str(failure).rstrip('.')}. {advice}")
        if time.monotonic() > deadline:
            break
    raise RunError(failures[0] if failures else "There is no other size to try.")


def replay(model: Path, given: Sequence[Feed], optimize: bool, custom_op_libs: Sequence[Path] = ()) -> list[Outputs]:
    """A model's or a chain's outputs on each feed."""
    results = []
    with open_runner(model, functools.partial(OrtRunner, optimize=optimize, custom_op_libs=custom_op_libs)) as runner:
        for feed in given:
            notify(f"Verifying, with the runtime's optimizations {'on' if optimize else 'off'}")
            results.append(runner.run(feed))
    return results
