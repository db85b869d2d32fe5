"""One model's optimization, stage by stage: plan, tune or measure, rewrite and verify, lower the precision, save."""

from __future__ import annotations

import contextlib
import functools
import os
from dataclasses import dataclass, replace
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING

from onnxopt import graph, pipeline
from onnxopt.analysis.shapes import Shapes
from onnxopt.analysis.summary import summarize
from onnxopt.data import by_symbol
from onnxopt.data.generator import InputGenerator
from onnxopt.data.interface import precision_of
from onnxopt.errors import InputError, OnnxoptError
from onnxopt.graph.files import left_over
from onnxopt.optimizer import recovery
from onnxopt.optimizer.measuring.results import Gain, estimated
from onnxopt.optimizer.plugins import apply_plugin, load_plugin
from onnxopt.optimizer.recovery import DroppedPass, Selection, WrongResultError
from onnxopt.optimizer.results import OptimizeResult, PassReport
from onnxopt.optimizer.tuning.choices import load_choices, save_choices
from onnxopt.optimizer.tuning.search import Tuning, search
from onnxopt.optimizer.verification import MismatchError, PassError, Verification, Verifier
from onnxopt.optimizer.verification.branches import has_branches
from onnxopt.options import Options
from onnxopt.pipeline import Outcome, Plan
from onnxopt.pipeline.catalog import PASSES
from onnxopt.precision.half import conversion as half
from onnxopt.precision.half.copies import Converter
from onnxopt.precision.quantization.results import AbandonedError
from onnxopt.precision.request import Request
from onnxopt.runtime import ort
from onnxopt.runtime.comparison import Tolerance
from onnxopt.runtime.isolation import Progress
from onnxopt.runtime.recording import Recording
from onnxopt.session import Session
from onnxopt.session.interface import declare_output_sizes
from onnxopt.targets.tensorrt.limits import Blocker, find_blockers

if TYPE_CHECKING:
    from onnxopt.optimizer.explanation import Question
    from onnxopt.optimizer.quantized import Quantized

_PATIENCE_SECONDS = 20.0  # and one more for each megabyte of weights


@dataclass
class _Attempt:
    model: graph.Model
    outcome: Outcome
    verification: Verification


class Job:
    """The rewriting can be repeated as often as tuning or the search for a fault needs."""

    def __init__(self, session: Session, options: Options) -> None:
        self._session, self._options = session, options
        self._request = Request.of(options)
        self._choices = Path(options.choices) if options.choices else None
        self._saves_to = self._choices if options.tune else None
        self._measures = (
            options.processor is None and options.passes is None and not options.tune and not options.choices
        )
        self._plugins = list(map(load_plugin, options.plugins))
        self._before = summarize(session.source.open() if session.changes else session.model)
        self._opset = options.opset
        self._sizes = session.asked_sizes()
        self._tolerance = Tolerance(options.rtol, options.atol)
        self._verifier: Verifier | None = None
        self._ready: tuple[graph.Model, Outcome] | None = None
        """What measuring has made already, for the first attempt."""
        self._trial = session.new_folder() / "trial.onnx"

    @functools.cached_property
    def _generator(self) -> InputGenerator:
        generator = self._session.generator(self._sizes)
        if self._session.example_sizes():
            return generator
        # The inputs will be small, so only large weights or a runaway loop take long.
        return replace(generator, patience=_PATIENCE_SECONDS + self._before.weight_bytes / 1e6)

    def run(self, output: Path | None) -> OptimizeResult:
        session, options = self._session, self._options
        self._require_usable(output)
        if not self._request.is_quantized:
            return self._run(output, None)
        from onnxopt.optimizer.quantized import Quantized

        quantized = Quantized(session, options, self._generator, self._plan())
        self._opset, known_warnings = quantized.opset, list(session.warnings)
        with contextlib.suppress(AbandonedError):
            return self._run(output, quantized)
        session.warnings[:] = known_warnings
        result = Job(
            session,
            replace(
                options,
                precision=quantized.around.precision,
                max_error=quantized.around.max_error,
                keep=quantized.around.keep,
                bounds=None,
                kinds=quantized.around.kinds,
            ),
        ).run(output)
        return replace(result, quantization=quantized.result, warnings=(*result.warnings, *quantized.warnings))

    def _run(self, output: Path | None, quantized: Quantized | None) -> OptimizeResult:
        session, options = self._session, self._options
        question = self._question() if options.explain else None
        plan, tuning = self._plan(), None
        if options.tune:
            plan, tuning = self._tune(plan)
        plan = replace(plan, trace=question is not None)
        plan, gain = self._measure(plan) if self._measures else (plan, None)
        if options.verify:
            self._start_verifier(plan)
        elif self._sizes and (conflict := self._generator.conflict(self._sizes)):
            session.warnings.append(conflict)
        attempt, dropped = self._rewrite_soundly(plan, None if self._request else output)
        if not gain or dropped:
            gain = estimated(attempt.model, attempt.outcome)
        if self._request and not gain.measured:  # the estimate is for fp32
            gain = replace(gain, speedup=None)
        conversion = None
        if quantized:
            exact = replace(plan, precision="fp32", skip=(*plan.skip, *(d.name for d in dropped if d.name in PASSES)))
            in_fp32 = functools.partial(self._rewrite, exact, None, None)
            conversion, gain = quantized.lower(attempt.model, attempt.outcome, exact, in_fp32)
        elif self._request:
            conversion = half.convert(attempt.model, self._request, self._generator, session, plan.kept)
        if self._request:
            self._save_lowered(attempt, plan, output)
        if tuning and self._request and "ort-cpu" in plan.destination.backends:
            gain = self._timed(attempt.model)
        if self._verifier and plan.destination.builds_engines and not self._verifier.engines:
            attempt.verification = replace(attempt.verification, blockers=_blockers(attempt.model))
        if choices := self._saves_to:
            faulty = (each.name for each in dropped if each.name in PASSES)
            save_choices(replace(plan, skip=(*plan.skip, *faulty)), choices)
        if self._verifier and isinstance(recording := self._verifier.recording, Recording):
            session.warn_once(recording.refused)
        session.warnings += map(recovery.warning, dropped)
        if options.verify and attempt.verification.reason:
            session.warnings.append(f"Not verified: {attempt.verification.reason}")
        explanation = question.answer(attempt.outcome, session.warnings) if question else None
        source, model = session.source, self._lasting(attempt.model, output)
        result = OptimizeResult(
            input=source.path,
            output=output,
            target=plan.target,
            processor=plan.processor,
            tuning=tuning,
            gain=gain,
            before=self._before,
            after=summarize(model),
            passes=_pass_reports(attempt.outcome),
            dropped=tuple(dropped),
            explanation=explanation,
            verification=attempt.verification,
            precision=conversion,
            quantization=quantized.summary(self._before, summarize(model)) if quantized else None,
            warnings=(*attempt.outcome.warnings, *session.warnings),
            seconds=perf_counter() - session.started,
            _convert=lambda: source.same_kind(graph.to_proto(model)),
        )
        if not (source.path and output):  # the caller may change what it gave
            _ = result.model
        return result

    def _require_usable(self, output: Path | None) -> None:
        """Fail before the work rather than after it."""
        choices = self._saves_to
        for path in filter(None, (output, choices)):
            if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
                raise InputError(f"Cannot write {path}: its folder is missing or read-only. Choose another place.")
        model_files = filter(None, (self._session.source.path, output, *self._session.model.data_files))
        if choices and choices.resolve() in map(Path.resolve, model_files):
            raise InputError(f"{choices} is a file of the model. Give --choices a file of its own.")

    def _question(self) -> Question:
        from onnxopt.optimizer.explanation import Question

        options, plugins = self._options, [plugin.name for plugin in self._plugins]
        subject = options.explain if isinstance(options.explain, str) else None
        may_gain_nodes = bool(plugins) or self._opset is not None
        return Question(subject, self._session.model, plugins, may_gain_nodes)

    def _plan(self) -> Plan:
        o = self._options
        plan = Plan.of(o.target, o.passes, o.skip, o.processor)
        if self._choices and not o.tune:
            plan = load_choices(self._choices, plan)
            sizes = by_symbol(self._session.specs, plan.sizes)
        else:
            sizes = self._session.example_sizes()
        request = self._request
        return replace(plan, sizes=sizes, precision=request.precision, kept=request.kept_in(self._session.model))

    def _converter(self, plan: Plan) -> Converter:
        return Converter(self._session, self._request.around(plan.destination), self._generator, plan.kept)

    def _tune(self, plan: Plan) -> tuple[Plan, Tuning]:
        from onnxopt.optimizer.tuning.judge import make_judge  # it brings TensorRT's adapter along

        session = self._session
        judge = make_judge(session, self._generator, plan.destination.backends, self._converter(plan))
        build = functools.partial(self._rewrite, selection=None, progress=None)  # its stages would hide tuning's
        return search(build, judge, session.file, plan, self._options.budget, session.new_folder(), session.progress)

    def _measure(self, plan: Plan) -> tuple[Plan, Gain | None]:
        """The plan that measures best. A pass that fails is for recovery to find."""
        if not (plan.destination.plans_for_host or plan.destination.builds_engines):
            return plan, None
        from onnxopt.optimizer.measuring.search import Measurer, gauge_for

        session = self._session
        if gauge := gauge_for(session, self._generator, plan, self._converter(plan)):
            if self._request.is_quantized and plan.destination.plans_for_host:  # its kernels are yet to change
                return gauge.calibrated(plan), None
            rewrite = functools.partial(self._rewrite, selection=None, progress=session.progress)
            is_edited = bool(self._plugins) or self._opset is not None
            with contextlib.suppress(PassError):
                made = Measurer(session, gauge, rewrite, is_edited).best(plan)
                self._ready = made.model, made.outcome
                return made.plan, made.gain
        return plan, None

    def _timed(self, model: graph.Model) -> Gain:
        """The final model against the input. Tuning has only compared models of one precision."""
        from onnxopt.optimizer.measuring.gauges import CpuGauge

        session = self._session
        if self._request.convert_io:
            return Gain(why_not_measured="the result takes other inputs than the original")
        gauge = CpuGauge(session, self._generator, Converter(session, Request(), self._generator, ()))
        file = session.new_folder() / "final.onnx"
        graph.save(model, file)
        try:
            return gauge.read(session.file, file).gain
        except OnnxoptError as error:
            return Gain(why_not_measured=str(error).rstrip("."))

    def _start_verifier(self, plan: Plan) -> None:
        """It starts on the original at once, while the passes are at work."""
        session = self._session
        self._tolerance = replace(self._tolerance, precision=precision_of(session.model))
        branches = has_branches(session.model)
        generator = replace(self._generator, axes=session.axes())
        self._verifier = Verifier(session.child, session.file, generator, session.progress, branches)
        if plan.destination.builds_engines:
            from onnxopt.optimizer.verification.engines import EngineVerifier
            from onnxopt.targets.tensorrt.build import asked_ranges

            ranges = asked_ranges(session)
            self._verifier.engines = EngineVerifier.if_installed(
                session.file, self._generator, ranges, session.progress
            )

    def _rewrite_soundly(self, plan: Plan, output: Path | None) -> tuple[_Attempt, list[DroppedPass]]:
        """Rewrite, verify and save, without the rewrites or passes that give a wrong result."""
        trial = functools.partial(self._attempt, plan, None)
        final = functools.partial(self._attempt, plan, output)
        if not self._options.recover:
            return final(self._everything(plan)), []
        # Saved choices name whole passes, and must give this very model again.
        most_bans = 0 if self._saves_to else recovery.MOST_BANS
        return recovery.without_faults(self._everything(plan), final, trial, most_bans)

    def _everything(self, plan: Plan) -> Selection:
        return Selection((*(plugin.name for plugin in self._plugins), *filter(plan.selects, PASSES)))

    def _rewrite(
        self, plan: Plan, selection: Selection | None, progress: Progress | None
    ) -> tuple[graph.Model, Outcome]:
        """The model after the plugins and the plan's passes, or after only a selection of them."""
        selection = selection or self._everything(plan)
        model = self._session.take_model()
        if self._opset is not None:
            from onnxopt.optimizer.opset import convert

            model = convert(model, self._opset)
        plugins = [plugin for plugin in self._plugins if plugin.name in selection.passes]
        model = functools.reduce(apply_plugin, plugins, model)
        plan = replace(
            plan,
            skip=tuple(name for name in PASSES if name not in selection.passes),
            banned=frozenset(selection.banned),
            fuel=selection.fuel,
            trace=plan.trace or selection.fuel is not None,
        )
        try:
            outcome = pipeline.run(model, plan, ort.evaluate, progress)
        except (OnnxoptError, MemoryError):
            raise
        except Exception as error:
            raise PassError(f"onnxopt fails with {type(error).__name__}: {error}") from error
        outcome.rewrites.update(plugin.name for plugin in plugins)
        if self._session.changes.fixed_sizes:
            declare_output_sizes(model.graph)
        return model, outcome

    def _attempt(self, plan: Plan, output: Path | None, selection: Selection) -> _Attempt:
        """A wrong result raises PassError, and replaces no file."""
        model, outcome = self._ready or self._rewrite(plan, selection, self._session.progress)
        self._ready = None
        attempt = _Attempt(model, outcome, Verification("verification was turned off."))

        def check(staged: Path) -> None:
            assert self._verifier
            attempt.verification = self._verifier.check(staged, self._tolerance)

        try:
            self._save(model, output, check if self._verifier else None)
        except MismatchError as error:
            raise WrongResultError(str(error), outcome) from error
        return attempt

    def _save_lowered(self, attempt: _Attempt, plan: Plan, output: Path | None) -> None:
        """The target's runtime has yet to see this file. No pass is to blame if it refuses, and nothing is saved."""
        verifier = self._verifier
        runs_on_cpu = plan.precision == "fp16" and "ort-cpu" in plan.destination.backends

        def check(staged: Path) -> None:
            assert verifier
            try:
                if runs_on_cpu:
                    verifier.require_running(staged)
                attempt.verification = verifier.with_engine(attempt.verification, staged, None)
            except MismatchError as error:
                remedy = "Name the nodes at fault with --keep, or choose another --precision."
                cause = str(error).rstrip(".")
                raise OnnxoptError(f"Nothing was saved, because in {plan.precision} {cause}.\n{remedy}") from error

        self._save(attempt.model, output, check if verifier and (runs_on_cpu or verifier.engines) else None)

    def _save(self, model: graph.Model, output: Path | None, check: graph.Check | None) -> None:
        """With no output, the model is written only to be checked."""
        if output:
            self._session.warnings += map(left_over, graph.save(model, output, check=check))
        elif check:
            graph.save(model, self._trial, check=check)

    def _lasting(self, model: graph.Model, output: Path | None) -> graph.Model:
        """The result, with weights that can be read for as long as the caller keeps it."""
        source = self._session.source.path
        if source and output:
            if source.resolve() == output.resolve():  # the file that its weights were in is gone
                model = graph.load(output)
            for file in model.sources:
                file.hold()
        return model


def _blockers(model: graph.Model) -> tuple[Blocker, ...]:
    """Those that stop every edition of TensorRT."""
    Shapes(model)
    return tuple(replace(blocker, site=None) for blocker in find_blockers(model, rtx=False))


def _pass_reports(outcome: Outcome) -> tuple[PassReport, ...]:
    gains = {name: (gain.cpu_ns / 1e6, gain.moved) for name, gain in outcome.gains.items()}
    return tuple(PassReport(name, count, *gains.get(name, ())) for name, count in outcome.rewrites.items() if count)
