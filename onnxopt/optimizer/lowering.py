"""Gives a rewritten model its final precision."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from onnxopt import graph, pipeline
from onnxopt.analysis.shapes import Shapes
from onnxopt.optimizer.candidates import Candidate, discard, with_file
from onnxopt.optimizer.job import Job
from onnxopt.optimizer.measuring import Measurer
from onnxopt.options import QUANTIZED
from onnxopt.precision.half import conversion
from onnxopt.precision.half.recast import tentatively
from onnxopt.precision.quantization import outliers
from onnxopt.precision.quantization.costs import FormCosts
from onnxopt.precision.quantization.deadline import Deadline
from onnxopt.precision.quantization.forms import Quantizer
from onnxopt.precision.quantization.observing import observe
from onnxopt.precision.quantization.results import Quantization
from onnxopt.precision.quantization.samples import of_each_kind, split
from onnxopt.precision.quantization.steps import Quantizing
from onnxopt.precision.request import Request
from onnxopt.precision.search import fastest
from onnxopt.precision.validation import NAMED
from onnxopt.runtime import ort
from onnxopt.runtime.runner import RunError

_SAMPLES_FOR_OUTLIERS = 4
_LEAST_UNBOUNDED_SPEEDUP = 1.15
"""The bound takes some of it back, and so do the passes that fp32 would get."""


def lower(job: Job, exact: Candidate, preview: conversion.Preview | None = None) -> Candidate:
    """It edits the candidate's model. If quantizing is abandoned, the result holds only the report of that."""
    if exact.plan.precision in QUANTIZED:
        return _quantized(job, exact)
    discard(exact)
    return _in_half_precision(job, replace(exact, file=None), job.request.at(exact.plan.precision), preview)


def _in_half_precision(
    job: Job, candidate: Candidate, request: Request, preview: conversion.Preview | None = None
) -> Candidate:
    model, kept = candidate.model, candidate.plan.kept
    converted, warnings = conversion.convert(model, request, job.generator, job.session, kept, preview)
    return replace(candidate, conversion=converted, warnings=(*candidate.warnings, *warnings))


def _quantized(job: Job, exact: Candidate) -> Candidate:
    target = exact.plan.destination
    exact = with_file(job, exact)
    assert exact.file
    is_timed = bool(job.backends) and not target.compiles
    candidate = replace(exact, file=None, unquantized=exact.file if is_timed else None)
    deadline = Deadline(None if job.options.tune else job.options.budget)
    if (around := target.quantizer().around) != "fp32":
        candidate = _in_half_precision(job, candidate, job.request.at(around))
    quantizer = _quantizer(job, candidate)
    if hopeless := _if_hopeless(job, candidate, quantizer):
        return replace(candidate, quantization=hopeless)
    if narrow := _split_outliers(job, quantizer):
        quantizer = _quantizer(job, candidate, narrow)
    quantizing = Quantizing(exact.file, job.generator, job.request, job.session, is_simulated=target.compiles)
    result = quantizing.quantize(quantizer, deadline, functools.partial(_is_slower, job) if is_timed else None)
    if result.wide and not result.abandoned:
        result = _after_postponed_passes(job, candidate, quantizing, result)
    return replace(candidate, quantization=result)


def _quantizer(job: Job, candidate: Candidate, outlier_products: Sequence[graph.Node] = ()) -> Quantizer:
    model, target = candidate.model, candidate.plan.destination
    Shapes(model)
    kept = {node: NAMED for node in model.graph.walk() if graph.label(node) in target.kept}
    kept |= dict.fromkeys(outlier_products, outliers.REASON)
    return target.quantizer()(model, target.processor, job.request.precision, kept, job.session.example_sizes())


def _split_outliers(job: Job, quantizer: Quantizer) -> list[graph.Node]:
    """The new products that stay in floats. Outliers show on any few samples."""
    blocks = outliers.find_blocks(quantizer) if quantizer.splits_outliers else []
    calibration, _ = split(job.generator.given.merged())
    few = of_each_kind(calibration, _SAMPLES_FOR_OUTLIERS)
    try:
        seen, _ = observe(quantizer.model, (block.down.probe for block in blocks), few, job.session)
    except RunError:  # calibration fails too, and says why
        return []
    return outliers.split_blocks(quantizer, blocks, seen)


def _is_slower(job: Job, model: Path, other: Path) -> bool:
    """If they cannot be timed, the estimate stands."""
    job.session.say("Timing four bits against eight")
    try:
        speedup = Measurer(job).compare(other, model).change.speedup
    except RunError:
        return False
    return speedup is not None and speedup < 1


def _if_hopeless(job: Job, candidate: Candidate, quantizer: Quantizer) -> Quantization | None:
    """The report of giving up at once, if the fastest forms, calibrated on a single sample, gain too little."""
    if not candidate.unquantized or not quantizer.may_gain_nothing:
        return None
    try:
        speedup = _unbounded_speedup(job, candidate.unquantized, quantizer)
    except RunError:
        return None
    if speedup is None or speedup >= _LEAST_UNBOUNDED_SPEEDUP:
        return None
    reason = f"even with no bound on its error it ran at only {speedup:.2f}× the speed of fp32"
    return Quantization(precision=job.request.precision, abandoned=reason, speedup=speedup)


def _unbounded_speedup(job: Job, unquantized: Path, quantizer: Quantizer) -> float | None:
    seen, _ = observe(quantizer.model, quantizer.probes(), job.generator.given[:1], job.session)
    costs = FormCosts(quantizer.offers(seen), quantizer.borders(seen), quantizer.size_worth)
    if not (forms := costs.forms(fastest(costs))):
        return None
    with tentatively(quantizer.model):
        quantizer.write(forms)
        graph.save(quantizer.model, file := job.new_file(), is_scratch=True)
    job.session.say(f"Timing the fastest forms in {job.request.precision}")
    return Measurer(job).compare(unquantized, file).change.speedup


def _after_postponed_passes(
    job: Job, candidate: Candidate, quantizing: Quantizing, result: Quantization
) -> Quantization:
    """Run the postponed passes on the unquantized layers, if a trial copy stays within the error bound."""
    exact = replace(candidate.plan, precision="fp32", trace=False)
    faulty = {each.name for each in candidate.dropped}
    passes = [name for name in candidate.plan.postponed if exact.selects(name) and name not in faulty]
    if not passes:
        return result
    plan = replace(exact, passes=(*passes, "dce"))
    with job.session.saved(candidate.model) as file:
        outcome = pipeline.run(copy := graph.load(file), plan, ort.evaluate)
        has_changed = any(outcome.rewrites[name] for name in passes)
        outputs = quantizing.measure_if_inside(copy) if has_changed else None
    if outputs is None:
        return result
    candidate.outcome.rewrites.update(pipeline.run(candidate.model, plan, ort.evaluate).rewrites)
    return replace(result, outputs=outputs)
