"""Quantizes a model as far as its answers on the user's samples allow."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from onnxopt.data.dataset import Dataset
from onnxopt.data.generator import InputGenerator
from onnxopt.errors import InputError
from onnxopt.graph import Model, Node, label
from onnxopt.precision.half.recast import tentatively
from onnxopt.precision.quantization.choice import Choice
from onnxopt.precision.quantization.costs import FormCosts
from onnxopt.precision.quantization.deadline import Deadline, OutOfTime
from onnxopt.precision.quantization.forms import Border, Observations, Offer, Quantizer
from onnxopt.precision.quantization.observing import observe
from onnxopt.precision.quantization.results import Quantization
from onnxopt.precision.quantization.samples import of_each_kind, split
from onnxopt.precision.quantization.sites import Site, stored
from onnxopt.precision.request import Request
from onnxopt.precision.search import Levels, fastest, search, search_below_starts
from onnxopt.precision.validation import IGNORED, NEEDED, Kept, ValidationSet
from onnxopt.runtime.answers import Coverage
from onnxopt.runtime.isolation import Step
from onnxopt.runtime.quality import Quality
from onnxopt.runtime.reference import RunSpec
from onnxopt.runtime.runner import RunError
from onnxopt.session import Session

_ENOUGH_SAMPLES = 12
_MOST_IN_A_TRIAL = 32  # of the calibration samples
_CONTRIB = "com.microsoft::"
_TOO_LATE = "the --budget ran out before any choice had stayed inside the bound"
_INTERRUPTED = "Quantizing was interrupted."

IsSlower = Callable[[Path, Path], bool]
"""Times two models, and says whether the first is slower than the second."""


class _Prepared(NamedTuple):
    observed: Observations
    offers: Sequence[Offer]
    borders: Sequence[Border]
    everything: ValidationSet
    """The samples of the trials, and those held back."""
    calibration: Dataset
    """The calibration samples that the model accepts."""


class Quantizing:
    def __init__(
        self, exact: Path, generator: InputGenerator, request: Request, session: Session, *, is_simulated: bool
    ) -> None:
        """`exact` is the model whose answers are to be kept.

        With `is_simulated`, ONNX Runtime only stands in for the target's runtime.
        """
        self._exact, self._generator, self._request = exact, generator, request
        self._session, self._is_simulated = session, is_simulated
        self._held_back: ValidationSet | None = None

    def quantize(self, quantizer: Quantizer, deadline: Deadline, is_slower: IsSlower | None) -> Quantization:
        """Edit the model in place, unless the result says that this was abandoned."""
        model, request = quantizer.model, self._request
        calibration, held_back = split(self._generator.given.merged())
        try:
            with deadline.enforced(self._session):
                prepared = self._prepare(quantizer, calibration, held_back)
                if not prepared.calibration:  # the model has refused them all
                    prepared = self._prepare(quantizer, prepared.everything.samples, held_back)
        except OutOfTime:
            return Quantization(precision=request.precision, abandoned=_TOO_LATE)
        except RunError as error:
            raise InputError(f"Quantizing needs runs of the model, which fails on the inputs: {error}") from error
        observed, offers, borders, everything, calibration = prepared
        self._held_back = everything.on(held_back) if everything.on(held_back).samples else everything
        in_trials = replace(everything.on(calibration), margin=1)
        choice = Choice(
            quantizer, [offer for offer in offers if offer.forms], borders, in_trials,
            self._held_back, request, self._session, is_simulated=self._is_simulated,
        )  # fmt: skip
        levels, stopped = self._search(choice, deadline, is_slower)
        chosen, paying = choice.forms(levels), choice.forms(fastest(choice))
        bounds = request.least if request.bounds or request.max_error is None else None
        result = Quantization(
            precision=request.precision,
            wide=list(_unquantized(quantizer, observed, offers, paying, chosen)),
            missed_by_fastest=choice.misses(fastest(choice)) if bounds else (),
            bounds=bounds,
            max_error=request.max_error,
            calibration_feeds=len(calibration),
            held_back_feeds=len(self._held_back.reference.cases),
            unmeasured=everything.unmeasured,
            warnings=list(_warnings(self._generator.given, everything)),
        )
        if sum(offer.float_ns - chosen[offer.site].ns for offer in offers if offer.site in chosen) <= 0:
            if all(site.is_table for site in paying):
                return result.given_up("no node would gain by it")
            return result.given_up(_TOO_LATE if stopped else "nothing that would gain stays inside the bound")
        before = {node.op for node in model.graph.walk()}
        quantizer.write(chosen)
        model.graph.journal.edits.clear()
        # Ctrl-C may have come in the middle of an edit.
        if stopped == _INTERRUPTED and self.measure_if_inside(model) is None:
            raise KeyboardInterrupt
        added = {node.op for node in model.graph.walk()} - before
        warnings = list(result.warnings)
        if stopped:
            warnings.append(f"{stopped} The result is inside the bound, but a whole search may find a faster one.")
        return replace(
            result,
            forms=dict(Counter(form.name for site, form in chosen.items() for _ in site.heads)),
            outputs=choice.held_back[levels],
            contrib_operators=sorted(op.removeprefix(_CONTRIB) for op in added if op.startswith(_CONTRIB)),
            warnings=warnings,
        )

    def _prepare(self, quantizer: Quantizer, calibration: Dataset, held_back: Dataset) -> _Prepared:
        """Calibrate, and then round the weights for the first trial while the child collects the exact answers."""
        session = self._session
        observed, refused = observe(quantizer.model, quantizer.probes(), calibration, session)
        given = (of_each_kind(calibration, _MOST_IN_A_TRIAL) + held_back).distinct()
        generator = replace(self._generator, given=given, sizes={})
        coverage = Coverage(repeats_all=False, optimize=True)
        collected = ValidationSet.start(quantizer.model, self._exact, generator, coverage, self._request, session)
        session.say("Comparing the quantized forms")
        offers, borders = list(quantizer.offers(observed)), list(quantizer.borders(observed))
        costs = FormCosts(offers, borders, quantizer.size_worth)
        with tentatively(quantizer.model):
            quantizer.write(costs.forms(fastest(costs)), lambda done: session.say(Step("Rounding the weights", done)))
        everything = collected()
        session.warn_once(warning for file, warning in refused.items() if file not in everything.reference.refused)
        if not everything.metrics:
            first = everything.unmeasured[0]
            raise InputError(f"No output can be measured. For {first.output!r}, {first.reason}. Give other --inputs.")
        accepted = Dataset(tuple(entry for entry in calibration.entries if entry.file not in refused))
        return _Prepared(observed, offers, borders, everything, accepted)

    def _search(self, choice: Choice, deadline: Deadline, is_slower: IsSlower | None) -> tuple[Levels, str]:
        """The best choice, and what stopped the search early, if anything. Ctrl-C with nothing to keep is passed on."""
        try:
            with deadline.enforced(self._session):
                return _with_optional_forms(choice, search(choice), is_slower), ""
        except OutOfTime:
            return choice.best_so_far(), "The --budget ran out."
        except KeyboardInterrupt:
            if not (self._session.may_stop_early and choice.forms(choice.best_so_far())):
                raise
            return choice.best_so_far(), _INTERRUPTED

    def measure_if_inside(self, model: Model) -> list[Quality] | None:
        """The quality of a further rewritten result on the held-back samples, or None if that is outside the bound."""
        assert self._held_back
        with self._session.saved(model) as file:
            trial = RunSpec(file, "Measuring the result's error", optimize=True, unfused_qdq=self._is_simulated)
            outputs = self._held_back.measure(trial, self._session)
        return outputs if all(self._request.used(output) <= 1 for output in outputs) else None


def _with_optional_forms(choice: Choice, usual: Levels, is_slower: IsSlower | None) -> Levels:
    """Four bits where the bound has room for them, unless the model then runs slower than with eight."""
    levels = search_below_starts(choice, usual)
    if levels == usual or is_slower is None:
        return levels
    with choice.saved(levels) as with_them, choice.saved(usual) as without_them:
        return usual if is_slower(with_them, without_them) else levels


def _warnings(given: Dataset, validation: ValidationSet) -> Iterator[str]:
    copies = len(given) - len(given.distinct())
    count = len(validation.samples)
    advice = f"Give {_ENOUGH_SAMPLES} or more."
    if copies:  # they would have flattered the error on those held back
        yield f"{copies} of the samples repeat others, and were left out. Only distinct samples help."
    if count == 1:
        yield f"With one sample, none is held out, so the error says nothing about other inputs. {advice}"
    elif count < _ENOUGH_SAMPLES:
        yield f"{count} samples are too few to measure the error well, so other inputs may do worse. {advice}"
    for each in validation.unmeasured:
        if each.reason != IGNORED:
            yield f"The error of {each.output!r} is not measured: {each.reason}. Check that output yourself."


def _unquantized(
    quantizer: Quantizer,
    seen: Observations,
    offers: Sequence[Offer],
    paying: Collection[Site],
    chosen: Collection[Site],
) -> Iterator[Kept]:
    """Each node with weights that is not quantized, and why."""
    reasons: dict[Node, str | None] = {}
    idle = set(quantizer.graphs[1:]) - {probe.subgraph for probe, statistics in seen.items() if statistics.runs}
    for sites, reason in (
        (quantizer.sites, "its activations were empty or not finite"),
        ([site for site in quantizer.sites if site.graph in idle], "no sample runs its branch or loop"),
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
        return quantizer.kept[node]
    if node.graph not in quantizer.graphs:
        return "it is inside a branch or a loop"
    if node.output.dtype != quantizer.dtype:
        return f"it does not compute in {quantizer.around}"
    return "it is too small, or the target has no such form for it"
