"""The choice among a target's forms, as a problem for the search."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from onnxopt.graph import Array
from onnxopt.precision.half.recast import tentatively
from onnxopt.precision.quantization import instruments
from onnxopt.precision.quantization.costs import FormCosts
from onnxopt.precision.quantization.forms import Border, Offer, Quantizer
from onnxopt.precision.quantization.samples import of_each_kind
from onnxopt.precision.request import Request
from onnxopt.precision.search import Levels, Move, Problem
from onnxopt.precision.validation import ValidationSet
from onnxopt.runtime.isolation import Step
from onnxopt.runtime.quality import Quality
from onnxopt.runtime.reference import RunSpec
from onnxopt.session import Workspace

# The share of the allowed squared error that a choice may use. Other inputs will do somewhat worse than ours.
_SHARE = 0.8
_MOST_FOR_CHANGED_DECISIONS = 1.4
_BLAME_OPERATIONS = 7e11  # for the runs that measure each site's error, which take about 10 s
_OPERATIONS_PER_BYTE = 8  # that take as long as loading weights, which is most of a decoder's step
_CRITICAL = 0.3  # of the worst output's error
_BLAME_SAMPLES, _BLAME_TEMPERATURE = (1, 8), 3
_REFINING_OPERATIONS = 8e11  # for the trials that take moves back
_REFINEMENTS = (2, 6)
_CHEAP = 0.02  # of the cost of the fastest choice
_LEAST_GAIN = 0.005  # of the time of all sites in floats


def used(outputs: Sequence[Quality], request: Request) -> Array:
    """The share of the allowed squared error that each output uses in its values, and in the decisions read from it.

    The two are kept apart, so that each has the same weight when the sites are blamed.
    """
    shares = []
    for output in outputs:
        cosines = [part for part in output.worst if part.measure == "cosine"]
        others = [part for part in output.worst if part.measure != "cosine"]
        shares.append(request.used(replace(output, agreement=None, overlap=None, worst=cosines)))
        shares.append(_used_by_decisions(replace(output, error=0, cosine=None, worst=others), request))
    return np.array(shares)


def _used_by_decisions(output: Quality, request: Request) -> float:
    """Changed decisions fail a trial, but where the overlap is known, it says by how much.

    Among seven rows, one changed decision is five times the allowed error. Yet a little less noise may undo it.
    """
    share = request.used(output)
    if output.overlap is None:
        return share
    overlaps = [part for part in output.worst if part.measure == "overlap"]
    by_overlap = request.used(replace(output, agreement=None, worst=overlaps))
    return max(by_overlap, min(share, _MOST_FOR_CHANGED_DECISIONS))


class Choice(FormCosts, Problem):
    """A trial passes only if the held-back samples agree too, but they have no say in which sites climb."""

    def __init__(
        self,
        quantizer: Quantizer,
        offers: Sequence[Offer],
        borders: Sequence[Border],
        in_trials: ValidationSet,
        held_back: ValidationSet,
        request: Request,
        workspace: Workspace,
        *,
        is_simulated: bool,
    ) -> None:
        super().__init__(offers, borders, quantizer.size_worth)
        self._in_trials, self._held_back, self._is_simulated = in_trials, held_back, is_simulated
        self._quantizer, self._request, self._workspace = quantizer, request, workspace
        self._model, self.least_gain = quantizer.model, _LEAST_GAIN * self._float_ns
        read_bytes = sum(offer.site.weight_bytes() for offer in offers if not offer.site.is_table)
        self._operations = max(sum(offer.operations for offer in offers) + _OPERATIONS_PER_BYTE * read_bytes, 1)
        self._trials: dict[Levels, Array] = {}
        self._outputs: dict[Levels, list[Quality]] = {}
        self.held_back: dict[Levels, list[Quality]] = {}

    def cheap_moves(self, levels: Levels) -> Sequence[Move]:
        """Each site's next form, where that removes the most predicted noise for the least cost."""
        worths = {}
        for place, (level, (first, *_)) in enumerate(zip(levels, self._groups, strict=True)):
            if first.site.is_product and level + 1 < len(first.forms):
                move, removed = Move(place, level + 1), first.forms[level].noise - first.forms[level + 1].noise
                worths[move] = removed / max(self.cost_of(move, levels), 1e-12)
        moves, spare = [], _CHEAP * self._cost(levels)
        for move in sorted(worths, key=worths.__getitem__, reverse=True):
            if (cost := self.cost_of(move, levels)) <= spare:
                moves.append(move)
                spare -= cost
        return moves

    def best_so_far(self) -> Levels:
        """The cheapest choice without optional forms that has passed a trial. All sites are at the top if none has."""
        passed = [levels for levels, errors in self._trials.items() if errors.max() <= 1]
        usual = [levels for levels in passed if not any(form.is_optional for form in self.forms(levels).values())]
        return min(usual, key=self._cost, default=tuple(self.heights))

    def misses(self, levels: Levels) -> list[str]:
        """The bounds that a choice which was tried misses on its worst output, in words."""
        if levels not in self._outputs:
            return []
        output = max(self._outputs[levels], key=self._request.used)
        return [f"{output.output}: {miss}" for miss in output.misses(self._request.least)]

    @contextlib.contextmanager
    def saved(self, levels: Levels) -> Iterator[Path]:
        """Within the block, a file holds the model with these forms."""
        with contextlib.ExitStack() as files:
            with tentatively(self._model):
                self._quantizer.write(self.forms(levels), self._rounding)
                file = files.enter_context(self._workspace.saved(self._model))
            yield file

    def trial(self, levels: Levels) -> Array:
        if levels not in self._trials:
            self._trials[levels] = self._tried(levels) if self.forms(levels) else np.zeros(1)
        return self._trials[levels]

    def _tried(self, levels: Levels) -> Array:
        title = f"Measuring the error in {self._request.precision}, trial {len(self._trials) + 1}"
        with self.saved(levels) as file:
            spec = RunSpec(file, title, optimize=True, unfused_qdq=self._is_simulated)
            self._outputs[levels] = self._in_trials.measure(spec, self._workspace)
            errors = used(self._outputs[levels], self._request) / _SHARE
            if errors.max() > 1:
                return errors
            self.held_back[levels] = self._held_back.measure(spec, self._workspace)
        return np.maximum(errors, used(self.held_back[levels], self._request) / _SHARE)

    def _rounding(self, done: float) -> None:
        self._workspace.say(Step("Rounding the weights", done))

    def may_refine(self, trials: int) -> bool:
        affordable = _REFINING_OPERATIONS / len(self._in_trials.reference.cases) / self._operations
        return bool(trials < np.clip(affordable, *_REFINEMENTS))

    def errors_by_site(self) -> Sequence[Array]:
        return self._blame

    @functools.cached_property
    def _blame(self) -> list[Array]:
        """The form that each site starts in is measured, and the others follow from that by their predicted noise.

        Only the outputs with the largest errors are measured. The others, such as most of a cache, get their mean.
        """
        groups, workspace = self._groups, self._workspace
        affordable = _BLAME_OPERATIONS / len(groups) / self._operations
        few = self._in_trials.on(of_each_kind(self._in_trials.samples, int(np.clip(affordable, *_BLAME_SAMPLES))))
        first_errors = next(iter(self._trials.values())).reshape(len(few.metrics), -1)
        is_critical = first_errors.max(1) >= _CRITICAL * min(first_errors.max(), 1 / _CRITICAL)
        critical = itertools.compress(few.metrics.items(), is_critical)
        metrics = {name: metric.softened(_BLAME_TEMPERATURE) for name, metric in critical}
        settings = [{instruments.SWITCH: np.array(place)} for place in range(len(groups))]
        started = list(zip(groups, self.starts, strict=True))
        forms = [{offer.site: offer.forms[level] for offer in group} for group, level in started]
        with (
            instruments.switched(self._model, forms),
            self._workspace.saved(self._model) as file,
        ):
            trial = RunSpec(file, "Measuring each layer's error", True, self._is_simulated)
            graded = workspace.child.call(
                few.reference.qualities_with, trial, metrics, settings, progress=workspace.progress
            )
        measured = _blended(np.array([used(outputs, self._request) for outputs in graded]))
        alone = np.repeat(measured.mean(1, keepdims=True), first_errors.size, 1)
        alone[:, is_critical.repeat(first_errors.shape[1])] = measured
        alone += 1e-4 * alone.mean(0) + 1e-12  # so few samples may show no error where there is some
        ratios = (
            [*(form.noise / group[0].forms[level].noise for form in group[0].forms), 0] for group, level in started
        )
        return [np.outer(ratio, errors) for ratio, errors in zip(ratios, alone, strict=True)]


def _blended(errors: Array) -> Array:
    """Each site's shares of an output's two errors, averaged. A few rows tell either of them only roughly."""
    pairs = errors.reshape(len(errors), -1, 2)
    totals = pairs.sum(0)
    shares = (pairs / np.maximum(totals, 1e-30)).sum(2) / np.maximum(np.count_nonzero(totals, 1), 1)
    return np.asarray(shares[..., None] * totals).reshape(errors.shape)
