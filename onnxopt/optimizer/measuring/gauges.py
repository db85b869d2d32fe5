"""Holding a result against its input in the real runtime: by time on the CPU, and by kernels in TensorRT."""

from __future__ import annotations

import abc
import contextlib
import functools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from onnxopt import graph
from onnxopt.analysis.shapes import Shapes
from onnxopt.analysis.summary import summarize
from onnxopt.data import sizes_of
from onnxopt.data.generator import HANG_SECONDS, InputGenerator
from onnxopt.optimizer.measuring.probe import host_rates
from onnxopt.optimizer.measuring.referees import Stopwatch
from onnxopt.optimizer.measuring.results import Gain, estimated_ns, largest_shares
from onnxopt.pipeline import Outcome, Plan
from onnxopt.precision.half.copies import Converter
from onnxopt.runtime import duel
from onnxopt.runtime.environment import cpu_and_runtime, machine_identity
from onnxopt.runtime.recording import accepted_samples
from onnxopt.runtime.runner import Feed, RunError
from onnxopt.runtime.settings import EngineOptions
from onnxopt.session import Session
from onnxopt.targets.tensorrt.build import asked_ranges
from onnxopt.targets.tensorrt.limits import find_blockers
from onnxopt.targets.tensorrt.runtime.edition import find_edition
from onnxopt.targets.tensorrt.runtime.engines import build_engine, capability_for
from onnxopt.targets.tensorrt.runtime.profiles import covering, widened

_MARGIN = 0.02  # a smaller change in time is none
_SECONDS, _LIMIT_SECONDS = 1.5, 10.0
_QUICKEST_NS = 50_000  # below this, the call itself takes much of the time
_LARGEST_BYTES = 1 << 30  # of weights, since both models are loaded at once


class Reading(NamedTuple):
    gain: Gain
    is_worse: bool


class Gauge(abc.ABC):
    """`generator` gives the user's samples, or one of typical size. `converter` gives a result its final precision."""

    def __init__(self, session: Session, generator: InputGenerator, converter: Converter) -> None:
        self._converter = converter
        self._session, self._generator = session, replace(generator, vary=False, typical=True)
        self._weight_bytes = summarize(session.model).weight_bytes

    @property
    @abc.abstractmethod
    def identity(self) -> Sequence[object]:
        """What its readings depend on, beside the model and the sizes."""

    def calibrated(self, plan: Plan) -> Plan:
        return plan

    def stopwatch(self, plan: Plan) -> Stopwatch | None:
        return None

    def obstacle(self, model: graph.Model, outcome: Outcome) -> str:
        """Why this result is not to be measured, if so."""
        return ""

    @abc.abstractmethod
    def read(self, baseline: Path, result: Path) -> Reading:
        """Raises OnnxoptError if either cannot be measured."""

    @functools.cached_property
    def _feed(self) -> Feed:
        """Generated sizes are confirmed by a run, where the model runs at all."""
        if not self._generator.given and self._generator.space.roles:
            with contextlib.suppress(RunError):
                return self._session.record(self._session.file, self._generator).cases[0].feed
        return replace(self._generator, given=self._samples(most=1)).first_feed()

    def _samples(self, most: int | None = None) -> Sequence[Feed]:
        """The first given samples that the original accepts. Verification names the others."""
        given, session = self._generator.given, self._session
        if len(given) > 1:
            with contextlib.suppress(RunError):
                places = session.child.call(accepted_samples, session.file, self._generator, most)
                return [given[place] for place in places] or given
        return given


class CpuGauge(Gauge):
    @property
    def identity(self) -> Sequence[object]:
        return *machine_identity(), repr(self._converter.request)

    def calibrated(self, plan: Plan) -> Plan:
        return replace(plan, rates=host_rates(self._session))

    def stopwatch(self, plan: Plan) -> Stopwatch | None:
        """A block is cut out in fp32, and its time says nothing of a lower precision."""
        return None if self._converter.request else Stopwatch(self._session, plan, self._weight_bytes)

    def obstacle(self, model: graph.Model, outcome: Outcome) -> str:
        if self._weight_bytes > _LARGEST_BYTES:
            return "the model is too large to load twice"
        ns = estimated_ns(model, outcome)
        return "the model is too quick to time" if ns is not None and ns < _QUICKEST_NS else ""

    def read(self, baseline: Path, result: Path) -> Reading:
        """The gain is over the baseline as it is, if both take the same inputs.

        16 bits are slower on most processors, and no pass is to blame for that. So a result is only worse if it also
        loses to the baseline in its own precision.
        """
        child, converter, libraries = self._session.child, self._converter, self._generator.custom_op_libs
        result = converter.copy_of(result)
        first = converter.copy_of(baseline) if converter.request.convert_io else baseline
        feed = converter.feed_for(result, self._feed)
        terms = duel.Terms(_SECONDS, _LIMIT_SECONDS, custom_op_libs=libraries)
        score = child.call(duel.duel, first, result, feed, terms)
        is_worse = score.shows_loss(_MARGIN)
        is_level = not (is_worse or score.shows_gain(_MARGIN))
        if is_worse and converter.copy_of(baseline) != first:
            is_worse = child.call(duel.duel, converter.copy_of(baseline), result, feed, terms).shows_loss(_MARGIN)
        times = child.call(duel.time_by_operator, result, feed, libraries) if is_level else {}
        gain = Gain(
            measured=True,
            speedup=score.speedup,
            before_ms=score.first_ms,
            after_ms=score.second_ms,
            machine=cpu_and_runtime()[0],
            sizes=sizes_of(self._generator.specs, feed),
            time_shares=largest_shares(times),
        )
        return Reading(gain, is_worse)


class _Counts(NamedTuple):
    kernels: int
    fused_attention: int


class EngineGauge(Gauge):
    """Raises BackendUnavailableError without TensorRT."""

    def __init__(self, session: Session, generator: InputGenerator, converter: Converter) -> None:
        super().__init__(session, generator, converter)
        self._edition = find_edition()
        effort = None if self._edition.rtx else 0  # classic TensorRT would time its kernels for minutes
        self._options = EngineOptions(optimization_level=effort, cache=False, timeout_s=HANG_SECONDS)
        self._ranges = asked_ranges(session)
        self._baseline: _Counts | None = None

    @property
    def identity(self) -> Sequence[object]:
        asked = repr((self._converter.request, self._ranges))
        return str(self._edition), capability_for(self._edition, self._options), asked

    def obstacle(self, model: graph.Model, outcome: Outcome) -> str:
        if not outcome.rewrites:
            return "nothing was rewritten"
        Shapes(original := graph.load(self._session.file))
        return "the input does not build" if find_blockers(original, rtx=self._edition.rtx) else ""

    def read(self, baseline: Path, result: Path) -> Reading:
        """The two are built side by side. A result that does not build is for verification to look into."""
        feed = self._feed
        files = [self._converter.copy_of(model) for model in ([result] if self._baseline else [result, baseline])]
        with ThreadPoolExecutor(1) as pool:
            pending = [pool.submit(self._count, "the input", file, False) for file in files[1:]]
            after = self._count("the result", files[0], True)
            before = self._baseline = self._baseline or pending[0].result()
        gain = Gain(
            measured=True,
            kernels_before=before.kernels,
            kernels_after=after.kernels,
            fused_attention_before=before.fused_attention,
            fused_attention_after=after.fused_attention,
            machine=str(self._edition),
            sizes=sizes_of(self._generator.specs, feed),
        )
        return Reading(gain, after.kernels > before.kernels or after.fused_attention < before.fused_attention)

    def _count(self, label: str, model: Path, shows_progress: bool) -> _Counts:
        seen = covering(self._generator.with_corners([self._feed, *self._samples()]))
        profile = widened(seen, self._generator, self._ranges)
        progress = self._session.progress if shows_progress else None
        try:
            listing = build_engine(model, [profile], self._options, progress=progress).listing
        except RunError as error:
            raise RunError(f"{label} does not build") from error
        if listing is None:
            raise RunError("TensorRT lists no kernels")
        return _Counts(len(listing.kernels), sum(kernel.attention for kernel in listing.kernels))
