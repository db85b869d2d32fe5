"""The part of a job that quantizes the rewritten model, and holds it against what the job would save without that."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from onnxopt import graph, pipeline
from onnxopt.analysis.summary import Summary
from onnxopt.data.generator import InputGenerator
from onnxopt.errors import InputError, OnnxoptError
from onnxopt.graph import Model
from onnxopt.optimizer.measuring.gauges import CpuGauge
from onnxopt.optimizer.measuring.results import Gain
from onnxopt.options import Options
from onnxopt.pipeline import Outcome, Plan
from onnxopt.precision.half import conversion as half
from onnxopt.precision.half.conversion import Conversion
from onnxopt.precision.half.copies import Converter
from onnxopt.precision.quantization import instruments
from onnxopt.precision.quantization.choice import Exams
from onnxopt.precision.quantization.results import Quantization
from onnxopt.precision.quantization.steps import Quantizing
from onnxopt.precision.request import Request
from onnxopt.runtime import ort
from onnxopt.session import Session

_LEAST_SPEEDUP = 1.03  # a smaller one is not worth any error
Rewrite = Callable[[], tuple[Model, Outcome]]


class Quantized:
    def __init__(self, session: Session, options: Options, generator: InputGenerator, plan: Plan) -> None:
        self._session, self._options, self._generator, self._postponed = session, options, generator, plan.postponed
        request, target = Request.of(options), plan.destination
        self.around = request.around(target)
        self._steps = Quantizing(session, request)
        self.warnings = self._steps.warnings
        self.opset = options.opset
        least = target.quantizer().opsets[request.precision]
        if options.opset is not None and options.opset < least:
            raise InputError(f"{request.precision} for this target needs opset {least}. Leave out --opset.")
        if options.opset is None and 0 < session.model.opset < least:
            self.opset = least

    @property
    def result(self) -> Quantization:
        return self._steps.result

    def summary(self, before: Summary, after: Summary) -> Quantization:
        return replace(self.result, size=after.weight_bytes / max(before.weight_bytes, 1))

    def lower(self, model: Model, outcome: Outcome, exact: Plan, in_fp32: Rewrite) -> tuple[Conversion | None, Gain]:
        """Edit the model that the passes made, or raise AbandonedError. `in_fp32` carries out the `exact` plan."""
        session, steps = self._session, self._steps
        target = replace(exact.destination, precision=self._options.precision)
        exams = steps.set_exams(model, target)
        conversion = half.convert(model, self.around, self._generator, session, exact.kept) if self.around else None
        steps.quantize(model, exams, target)
        self._respell(model, outcome, exact, exams)
        is_timed = (
            self._options.processor is None
            and self._options.passes is None
            and not self._options.tune
            and not self._options.choices
            and target.plans_for_host
        )
        gain = self._timed(model, outcome, in_fp32) if is_timed else Gain()
        if self.opset != self._options.opset:
            self.warnings.append(f"The model now has opset {self.opset}, which {target.precision} needs.")
        session.warnings += self.warnings
        return conversion, gain

    def _respell(self, model: Model, outcome: Outcome, exact: Plan, exams: Exams) -> None:
        """Give the sites that stayed wide the spellings that they have waited for, if a copy bears their rounding."""
        passes = tuple(filter(exact.selects, self._postponed))
        if not passes or not self.result.wide:
            return
        plan = replace(exact, passes=(*passes, "dce"), trace=False)
        with instruments.saved(model, self._session) as file:
            late = pipeline.run(copy := graph.load(file), plan, ort.evaluate)
            if not any(late.rewrites[name] for name in passes) or not self._steps.accepts(copy, exams):
                return
        outcome.rewrites.update(pipeline.run(model, plan, ort.evaluate).rewrites)

    def _timed(self, model: Model, outcome: Outcome, in_fp32: Rewrite) -> Gain:
        session, steps = self._session, self._steps
        gauge = CpuGauge(session, self._generator, Converter(session, Request(), self._generator, ()))
        if obstacle := gauge.obstacle(model, outcome):
            return Gain(why_not_measured=obstacle)
        session.say("Timing the result against fp32")
        try:
            with instruments.saved(model, session) as file, instruments.saved(in_fp32()[0], session) as wide:
                speedup = gauge.read(wide, file).gain.speedup or 0
                steps.result = replace(steps.result, speedup=speedup)
                if speedup < _LEAST_SPEEDUP:
                    steps.abandon(f"what stays inside the bound ran at {speedup:.2f}× the speed of fp32")
                return gauge.read(session.file, file).gain
        except OnnxoptError as error:
            return Gain(why_not_measured=str(error).rstrip("."))
