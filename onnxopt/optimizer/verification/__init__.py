"""Whether a rewritten model still computes what the original does.

A child process runs one model at a time in ONNX Runtime, and starts on the original while the passes are at work.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from onnxopt import graph
from onnxopt.data.files import checked_feed
from onnxopt.data.generator import InputGenerator
from onnxopt.data.interface import input_specs
from onnxopt.errors import OnnxoptError
from onnxopt.optimizer.verification.branches import with_every_branch
from onnxopt.optimizer.verification.nudge import nudge
from onnxopt.optimizer.verification.placeholders import placeholders
from onnxopt.runtime.comparison import Difference, Tolerance, compare, compare_outputs, worst
from onnxopt.runtime.isolation import Child, Progress
from onnxopt.runtime.recording import Recording, record, replay
from onnxopt.runtime.runner import Outputs, RunError
from onnxopt.targets.tensorrt.limits import Blocker

if TYPE_CHECKING:
    from onnxopt.optimizer.verification.engines import EngineVerifier

_MOST_ROUNDING = 1e-3  # of an output's scale; a larger change is not put down to rounding
_MARGIN, _NUDGES = 4, 3
_MARGIN_ON_ONE_FEED = 32  # a few runs on one feed can all happen to move little
_CHAOTIC = "the last bits of the weights change it as much"
_FAINT = "empty, NaN or all but zero"


class MismatchError(OnnxoptError):
    """A rewritten model does not behave like the original."""


class PassError(OnnxoptError):
    """The passes failed, or gave a wrong result. `suspects` are those that changed anything, where that is known."""

    def __init__(self, message: str, suspects: Sequence[str] | None = None) -> None:
        super().__init__(message)
        self.suspects = suspects


@dataclass(frozen=True)
class EngineCheck:
    """What TensorRT made of a result. Whatever is amiss here is no better with the original."""

    edition: str
    built: bool
    ran: bool
    """Whether the engine's outputs were compared, which takes a GPU. Otherwise only their shapes were."""
    feeds: int
    """How many of the feeds the engine was built for."""
    refusal: str = ""
    """Why it does not build, or does not run on the GPU."""
    wrong: tuple[str, ...] = ()


@dataclass(frozen=True)
class Verification:
    reason: str = ""
    """Why the model is not verified; empty if it is. The outputs that could be compared agree all the same."""
    sizes: tuple[dict[str, int], ...] = ()
    """The size of each dynamic dimension in each feed."""
    outputs: tuple[Difference, ...] = ()
    """Each output's worst difference over all runs. A random output has none."""
    left_out: Mapping[str, str] = field(default_factory=dict)
    """The outputs of which the runs prove nothing, each with the cause."""
    branches_not_run: tuple[str, ...] = ()
    with_runtime_optimizations: bool = False
    """Whether the result was also run with ONNX Runtime's own optimizations, which some originals do not survive."""
    tensorrt: EngineCheck | None = None
    """For the target tensorrt, where it is installed."""
    blockers: tuple[Blocker, ...] | None = None
    """For the target tensorrt, where it is not installed: what is known to keep it from building the result."""


class Verifier:
    def __init__(
        self,
        child: Child,
        original: Path,
        generator: InputGenerator,
        progress: Progress | None = None,
        branches: bool = False,
    ) -> None:
        """`branches` says that the original has an If, so that feeds are to be found for both its sides."""
        self._has_branches = branches
        self._child, self._original, self._generator, self._progress = child, original, generator, progress
        self._wait = child.submit(record, original, generator, progress=progress)
        self._nudged: list[list[Outputs]] = []
        self._moves: dict[tuple[int, str], list[float]] = {}
        self._chaotic: dict[str, None] = {}
        """The outputs of the last model checked that differ, but no more than the original's do from rounding."""
        self.engines: EngineVerifier | None = None

    @functools.cached_property
    def recording(self) -> Recording | RunError:
        """The original's runs, or why there are none."""
        try:
            recording = self._wait()
        except RunError as error:
            return error
        if self._has_branches:
            return with_every_branch(recording, self._original, self._generator, self._child, self._progress)
        return recording

    def check(self, model: Path, tolerance: Tolerance) -> Verification:
        """Compare a model with the original, and raise MismatchError if it differs."""
        recording = self.recording
        if isinstance(recording, RunError):
            return Verification(f"the original cannot be run: {str(recording).rstrip('.')}.")
        self._chaotic = {}
        plain, fused = (self._compare(model, recording, optimize, tolerance) for optimize in (False, True))
        outputs = tuple(worst(list(column)) for column in zip(*plain, *fused, strict=True))
        faint = [difference.output for difference in outputs if not difference.conclusive]
        empty = sorted(placeholders(self._original).intersection(faint)) if faint else []
        left_out = dict.fromkeys(recording.unstable, "it is random") | dict.fromkeys(faint, f"it is {_FAINT}")
        left_out |= dict.fromkeys(self._chaotic, _CHAOTIC)
        verification = Verification(
            reason=_chaos(list(self._chaotic)) or _doubt(recording, faint, empty),
            sizes=tuple(case.sizes for case in recording.cases),
            outputs=tuple(difference for difference in outputs if difference.output not in self._chaotic),
            left_out=left_out | dict.fromkeys(empty, "it is an empty placeholder"),
            branches_not_run=tuple(recording.branches_not_run),
            with_runtime_optimizations=bool(fused),
        )
        return self.with_engine(verification, model, tolerance)

    def with_engine(self, verification: Verification, model: Path, tolerance: Tolerance | None) -> Verification:
        """Add TensorRT's verdict, where it has a say. With no tolerance, the outputs' values are not compared."""
        if not self.engines or isinstance(self.recording, RunError):
            return verification
        found = self.engines.check(model, self.recording, tolerance)
        reason = verification.reason or (f"{found.wrong[0]}." if found.wrong else "")
        return replace(verification, reason=reason, tensorrt=found)

    def require_running(self, model: Path) -> None:
        """Raise MismatchError if ONNX Runtime runs the original, and not this model in a lower precision."""
        if isinstance(self.recording, RunError):
            return
        specs = input_specs(graph.load(model))
        cases = [replace(case, feed=checked_feed(specs, case.feed, [])) for case in self.recording.cases[:1]]
        try:
            self._replay(model, replace(self.recording, cases=cases), optimize=True)
        except RunError as error:
            if self._optimized_by_runtime is not None:
                raise MismatchError(f"ONNX Runtime cannot run it: {error}") from error

    def _compare(
        self, model: Path, recording: Recording, optimize: bool, tolerance: Tolerance
    ) -> list[list[Difference]]:
        """Each feed's differences."""
        setting = f"with the runtime's optimizations {'on' if optimize else 'off'}"
        try:
            actual = self._replay(model, recording, optimize)
        except RunError as error:
            if optimize and self._optimized_by_runtime is None:
                return []
            raise MismatchError(f"it cannot be run {setting}: {error}") from error
        for name in recording.unstable:
            if _kind(actual[0].get(name)) != _kind(recording.cases[0].outputs[name]):
                raise MismatchError(f"the random output {name!r} is missing, or has another type or rank")
        rows = [
            compare_outputs(recording.repeatable(case), got, tolerance)
            for case, got in zip(recording.cases, actual, strict=True)
        ]
        for index, (row, got) in enumerate(zip(rows, actual, strict=True)):
            row[:] = [d if d.agrees else self._second_look(d, index, got, optimize, tolerance) for d in row]
        if wrong := _first_wrong(rows):
            raise MismatchError(f"the output {wrong.output!r} differs {setting}: {wrong.problem}")
        return rows

    def _second_look(
        self, found: Difference, index: int, actual: Outputs, optimize: bool, tolerance: Tolerance
    ) -> Difference:
        """Weigh a difference on one feed against what the original does when it is rounded otherwise.

        Where the runtime's own optimizations get the original wrong, they do so for the result too.
        """
        assert isinstance(self.recording, Recording)
        name = found.output
        if name not in actual:
            return found
        if tolerance.rtol is None and tolerance.atol is None and self._is_rounding(found, index):
            return replace(found, agrees=True, problem="")
        if optimize and (runs := self._optimized_by_runtime or []):
            other = compare(name, runs[index][name], actual[name], tolerance)
            if other.agrees:
                return other
        if tolerance.rtol is None and tolerance.atol is None and self._is_chaotic(found, index, tolerance):
            self._chaotic[name] = None
            return replace(found, agrees=True, problem="")
        return found

    def _is_rounding(self, found: Difference, index: int) -> bool:
        """Whether rounding moves this output of the original nearly as far on some feed, and noticeably on this one.

        Where a Softmax has a near tie, one or two elements amplify a last bit, by an amount that is a matter of luck.
        Among many feeds one will be unlucky, so all of them show how far rounding can go. A feed on which the
        original stays still is held to that, so a rewrite that is wrong on every feed, or in one branch, still fails.
        """
        if not 0 < found.max_rel < _MARGIN * _MOST_ROUNDING:
            return False
        on_any_feed = on_this_feed = 0.0
        for number, runs in enumerate(self._rounded_otherwise()):
            moves = self._moves_of(found.output, number, runs)
            on_any_feed = max(on_any_feed, *moves)
            on_this_feed = max(on_this_feed, moves[index])
            if found.max_rel <= min(_MARGIN * on_any_feed, _MARGIN_ON_ONE_FEED * on_this_feed):
                return True
        return False

    def _moves_of(self, name: str, number: int, runs: list[Outputs]) -> list[float]:
        """How far these runs of the original move an output on each feed, with 0 where that is too far for rounding."""
        assert isinstance(self.recording, Recording)
        if (number, name) not in self._moves:
            pairs = zip(self.recording.cases, runs, strict=True)
            moves = [compare(name, case.outputs[name], run[name]).max_rel for case, run in pairs]
            self._moves[number, name] = [move if move < _MOST_ROUNDING else 0.0 for move in moves]
        return self._moves[number, name]

    def _is_chaotic(self, found: Difference, index: int, tolerance: Tolerance) -> bool:
        """Whether the original moves about as far, both by the runtime's optimizations and by a nudge of its weights.

        Then the feed can tell no right rewrite from a wrong one. The runtime's word alone might be a defect of its own.
        Quantized activations are known to amplify a last bit, so there the nudge is enough.
        """
        assert isinstance(self.recording, Recording)
        name, expected = found.output, self.recording.cases[index].outputs[found.output]

        def moves_as_far(runs: list[Outputs]) -> bool:
            own = compare(name, expected, runs[index][name])
            return own.max_rel >= _MOST_ROUNDING and found.max_abs <= _MARGIN * own.max_abs < math.inf

        if not self._optimized_by_runtime:
            return False
        witnesses = self._rounded_otherwise()
        by_runtime = next(witnesses)
        nudge_is_enough = tolerance.precision == "int8" or self.recording.cases[index].is_untied
        return (nudge_is_enough or moves_as_far(by_runtime)) and any(map(moves_as_far, witnesses))

    def _rounded_otherwise(self) -> Iterator[list[Outputs]]:
        """The original's outputs with the runtime's optimizations on, and then with its weights nudged."""
        assert isinstance(self.recording, Recording)
        if self._optimized_by_runtime:
            yield self._optimized_by_runtime
        for seed in range(_NUDGES):
            if seed == len(self._nudged):
                if not nudge(model := graph.load(self._original), seed):
                    return
                with tempfile.TemporaryDirectory(prefix="onnxopt-") as scratch:
                    graph.save(model, path := Path(scratch, "nudged.onnx"))
                    try:
                        self._nudged.append(self._replay(path, self.recording, optimize=False))
                    except RunError:
                        return
            yield self._nudged[seed]

    @functools.cached_property
    def _optimized_by_runtime(self) -> list[Outputs] | None:
        assert isinstance(self.recording, Recording)
        with contextlib.suppress(RunError):
            return self._replay(self._original, self.recording, optimize=True)
        return None

    def _replay(self, model: Path, recording: Recording, optimize: bool) -> list[Outputs]:
        """The runtime's optimizations trust names. Where we made same-named axes differ, the recording stands in."""
        is_run = [not (optimize and case.is_untied) for case in recording.cases]
        feeds = [case.feed for case in itertools.compress(recording.cases, is_run)]
        libraries = self._generator.custom_op_libs
        runs = iter(self._child.call(replay, model, feeds, optimize, libraries, progress=self._progress))
        return [next(runs) if ran else case.outputs for case, ran in zip(recording.cases, is_run, strict=True)]


def _first_wrong(rows: list[list[Difference]]) -> Difference | None:
    return next((difference for row in rows for difference in row if not difference.agrees), None)


def _kind(value: object) -> object:
    return type(value), getattr(value, "dtype", None), getattr(value, "ndim", None)


def _chaos(outputs: Sequence[str]) -> str:
    return f"the original amplifies rounding, so that {outputs[0]!r} cannot be compared." if outputs else ""


def _doubt(recording: Recording, faint: Sequence[str], empty: Sequence[str]) -> str:
    """Why agreement does not speak for the whole model, if so."""
    if recording.unstable:
        return f"the original differs from itself on the same input, in {recording.unstable[0]!r}."
    unexplained = [name for name in faint if name not in empty]
    if unexplained and all(case.generated for case in recording.cases):
        return f"the output {unexplained[0]!r} is {_FAINT} on random inputs. Give real ones with --inputs."
    if len(faint) == len(recording.cases[0].outputs):
        return f"every output is {_FAINT} on these inputs. Give others."
    return ""
