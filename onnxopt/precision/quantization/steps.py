"""Quantize a model as far as its answers on the user's feeds allow."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from onnxopt.analysis.shapes import Shapes
from onnxopt.errors import InputError
from onnxopt.graph import Model, Node, label
from onnxopt.precision.expose import expose
from onnxopt.precision.half.conversion import NAMED, NEEDED, Kept
from onnxopt.precision.half.rounding import IGNORED, RANDOM, Unmeasured
from onnxopt.precision.quantization import instruments, runs
from onnxopt.precision.quantization.choice import Choice, Exams, used
from onnxopt.precision.quantization.forms import Form, Observations, Offer, Quantizer
from onnxopt.precision.quantization.results import AbandonedError, Quantization
from onnxopt.precision.quantization.runs import Exam, Watch
from onnxopt.precision.quantization.samples import ENOUGH, Samples, spread
from onnxopt.precision.quantization.sites import Site, stored
from onnxopt.precision.request import Request
from onnxopt.precision.search import fastest, search
from onnxopt.runtime.quality import resolve_kinds, with_measures
from onnxopt.runtime.runner import RunError
from onnxopt.session import Session
from onnxopt.targets.target import Target

_MOST_JUDGES = 32  # of the calibration feeds, in each trial
_CONTRIB = "com.microsoft::"
_HOW_TO_FEED = (
    "Save a dozen or more real inputs, each with numpy.savez('samples/0.npz', **feed), and add --inputs samples."
)


class Quantizing:
    """The steps of one run. It reads the feeds at once, so that a mistake in them shows before any work."""

    def __init__(self, session: Session, request: Request) -> None:
        self._session, self._request = session, request
        if not session.given:
            raise InputError(f"{request.precision} needs real inputs, to calibrate on and to judge by. {_HOW_TO_FEED}")
        self._outputs = [info.name for info in session.model.graph.output_infos]
        self._kinds = resolve_kinds(request.kinds, self._outputs)
        self._samples = Samples.of(session.given, session.new_folder(), self._refusals)
        self.warnings = list(_doubts(self._samples))
        session.warn_once(self._samples.refused)
        self.result = Quantization(
            precision=request.precision,
            bounds=request.least if request.bounds or request.max_error is None else None,
            max_error=request.max_error,
            calibration_feeds=len(self._samples.calibration),
            held_back_feeds=len(self._samples.held_back),
        )

    def _refusals(self, files: list[Path]) -> dict[Path, str]:
        session = self._session
        generator = replace(session.generator({}), given=())
        try:
            return session.child.call(runs.refusals, session.file, generator, files, progress=session.progress)
        except RunError:  # the model does not load, which the first exam reports
            return {}

    def set_exams(self, model: Model, target: Target) -> Exams:
        """Record the answers of the model, while it is still exact."""
        session, samples = self._session, self._samples
        judges = spread(samples.calibration, _MOST_JUDGES)
        feeds = list(dict.fromkeys([*judges, *samples.held_back]))
        exam = Exam(feeds, session.feeding.libraries, {})
        with instruments.saved(model, session) as file:
            try:
                arguments = file, exam, session.output_facts, self._kinds
                exam = session.child.call(runs.set_exam, *arguments, progress=session.progress)
            except RunError as error:
                raise InputError(f"Quantizing needs runs of the model, which fails on the inputs: {error}") from error
        unmeasured = [
            Unmeasured(name, self._why_unmeasured(name, exam)) for name in self._outputs if name not in exam.metrics
        ]
        if not exam.metrics:
            first = unmeasured[0]
            raise InputError(f"No output can be judged. For {first.output!r}, {first.reason}. Give other --inputs.")
        exam = replace(exam, metrics=with_measures(exam.metrics, self._request.bounds))
        self.result = replace(self.result, unmeasured=unmeasured)
        self.warnings += [
            f"The error of {each.output!r} is not measured: {each.reason}."
            for each in unmeasured
            if self._kinds.get(each.output) != "ignore"
        ]
        calibration = replace(exam, feeds=judges, margin=1, is_simulated=target.builds_engines)
        return Exams(calibration, replace(exam, feeds=samples.held_back))

    def _why_unmeasured(self, output: str, exam: Exam) -> str:
        if self._kinds.get(output) == "ignore":
            return IGNORED
        return RANDOM if output in exam.random else "it is empty on these inputs"

    def quantize(self, model: Model, exams: Exams, target: Target) -> None:
        """Edit the model in place, or raise AbandonedError."""
        Shapes(model)
        kept = {node for node in model.graph.walk() if label(node) in target.kept}
        quantizer = target.quantizer()(model, target.processor, target.precision, kept)
        seen = self._calibrate(quantizer)
        self._session.say("Weighing the forms")
        offers = list(quantizer.offers(seen))
        open_offers = [offer for offer in offers if offer.forms]
        choice = Choice(quantizer, open_offers, list(quantizer.borders(seen)), exams, self._request, self._session)
        levels = search(choice)
        chosen, paying = choice.forms(levels), choice.forms(fastest(choice))
        self.result = replace(self.result, wide=list(_wide(quantizer, offers, paying, chosen)))
        if sum(offer.float_ns - chosen[offer.site].ns for offer in offers if offer.site in chosen) <= 0:
            could_pay = any(not site.is_table for site in paying)
            self.abandon("nothing that would gain stays inside the bound" if could_pay else "no node would gain by it")
        before = {node.op for node in model.graph.walk()}
        quantizer.write(chosen)
        model.graph.journal.edits.clear()
        added = {node.op for node in model.graph.walk()} - before
        self.result = replace(
            self.result,
            forms=dict(Counter(form.name for site, form in chosen.items() for _ in site.heads)),
            outputs=choice.held_back[levels],
            contrib_operators=sorted(op.removeprefix(_CONTRIB) for op in added if op.startswith(_CONTRIB)),
        )

    def abandon(self, reason: str) -> NoReturn:
        self.result = replace(self.result, abandoned=reason, forms={}, outputs=(), contrib_operators=())
        self.warnings.append(f"Nothing is in {self._request.precision}, because {reason}.")
        raise AbandonedError

    def accepts(self, model: Model, exams: Exams) -> bool:
        """Whether the result is still inside the bound after further exact rewrites. If so, its error is reported."""
        with instruments.saved(model, self._session) as file:
            outputs = self._session.child.call(runs.grade, file, exams.held_back, "Measuring the result's error")
        if is_inside := bool(used(outputs, self._request).max() <= 1):
            self.result = replace(self.result, outputs=outputs)
        return is_inside

    def _calibrate(self, quantizer: Quantizer) -> Observations:
        session, probes = self._session, list(dict.fromkeys(quantizer.probes()))
        if not probes:
            return {}
        values = list(dict.fromkeys(probe.value for probe in probes))
        with expose(quantizer.model, values) as outputs, instruments.saved(quantizer.model, session) as file:
            watches = [Watch(outputs[probe.value], probe.axis, probe.window) for probe in probes]
            arguments = file, self._samples.calibration, watches, session.feeding.libraries, session.new_folder()
            statistics = session.child.call(runs.calibrate, *arguments, progress=session.progress)
        return dict(zip(probes, statistics, strict=True))


def _doubts(samples: Samples) -> Iterator[str]:
    if samples.repeats:
        yield f"{samples.repeats} of the feeds repeat others, and were left out."
    if samples.count == 1:
        yield f"With one feed, none is held back, and the error says nothing of other inputs. Give {ENOUGH} or more."
    elif samples.count < ENOUGH:
        yield f"{samples.count} feeds are too few to judge by, and other inputs may do worse. Give {ENOUGH} or more."


def _wide(
    quantizer: Quantizer, offers: Sequence[Offer], paying: Mapping[Site, Form], chosen: Mapping[Site, Form]
) -> Iterator[Kept]:
    """Each node with weights that is not quantized, and why."""
    reasons: dict[Node, str | None] = {}
    for sites, reason in (
        (quantizer.sites, "its activations were empty or not finite"),
        (quantizer.shared, "many nodes share its weights"),
        ([offer.site for offer in offers], "fewer bits would not pay there"),
        (paying, NEEDED),
        (chosen, None),
    ):
        reasons |= {node: reason for site in sites for node in site.heads}
    for node in quantizer.model.graph.walk():
        if reason := reasons[node] if node in reasons else _why_no_site(node, quantizer):
            yield Kept(label(node), node.op, reason)


def _why_no_site(node: Node, quantizer: Quantizer) -> str | None:
    """None for a node that has no weights to speak of."""
    if node.op not in ("MatMul", "Gemm", "Conv", "ConvTranspose", "LSTM", "GRU", "RNN") or not stored(node.inputs[1]):
        return None
    if node in quantizer.kept:
        return NAMED
    if node.graph.owner:
        return "it is inside a branch or a loop"
    if node.output.dtype != quantizer.dtype:
        return f"it does not compute in {quantizer.around}"
    return "it is too small, or the target has no such form for it"
