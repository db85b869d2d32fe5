"""Comparing an optimized model's interface and figures with its golden and its budgets."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from onnxopt.commands.check.golden import Structure
from onnxopt.commands.check.results import Failure, Figure, Timing

UPDATE = "'onnxopt check --update'"
_MAX_OPERATORS = 8
_QUANTIZED_SLACK = 0.05  # rounding on another processor may change how a layer is quantized
_LATENCY_SLACK = 0.01
_ENGINE_FIGURES = ("kernels", "fused-attention")
_FIGURES = ("nodes", "shuffles", "shuffled-bytes", "weight-bytes", *_ENGINE_FIGURES)


def interface_changes(golden: Structure, now: Structure) -> Iterator[Failure]:
    for role, old, new in (("input", golden.inputs, now.inputs), ("output", golden.outputs, now.outputs)):
        changes = [f"The {role} {name!r} is gone." for name in old if name not in new]
        changes += [f"The {role} {name!r} is new." for name in new if name not in old]
        changes += [f"The {role} {n!r} is {new[n]}, and was {old[n]}." for n in old if new.get(n, old[n]) != old[n]]
        if not changes and list(old) != list(new):
            changes.append(f"The {role}s are in the order {list(new)}, and were in {list(old)}.")
        yield from (Failure("interface", change) for change in changes)


def figures(golden: Structure, now: Structure) -> list[Figure]:
    is_quantized = "weight-bytes" in now.figures
    slack = _QUANTIZED_SLACK if is_quantized else 0
    found = []
    for name in _FIGURES:
        old, new = golden.figures.get(name), now.figures.get(name)
        if old is None and new is None:
            continue
        more_is_better = name == "fused-attention"
        if old is None or new is None or (name in _ENGINE_FIGURES and golden.tensorrt != now.tensorrt):
            found.append(Figure(name, old, new, "not comparable"))
        elif abs(new - old) <= (0 if more_is_better else slack * old):
            found.append(Figure(name, old, new, "same"))
        else:
            found.append(Figure(name, old, new, "better" if (new > old) == more_is_better else "worse"))
    return found


def with_engine_of(old: Structure, new: Structure) -> Structure:
    kept = {name: value for name, value in old.figures.items() if name in _ENGINE_FIGURES}
    return replace(new, figures={**new.figures, **kept}, tensorrt=old.tensorrt, builds=old.builds)


def regressions(golden: Structure, now: Structure) -> Iterator[Failure]:
    for figure in figures(golden, now):
        if figure.verdict == "worse":
            detail = f" ({_operator_changes(golden, now)})" if figure.name == "nodes" else ""
            yield Failure("figure", f"The figure {_change(figure)}{detail}.")


def remarks(golden: Structure, now: Structure) -> Iterator[str]:
    """What has changed without getting worse."""
    found = figures(golden, now)
    if better := [_change(figure) for figure in found if figure.verdict == "better"]:
        yield f"Improved: {'; '.join(better)}. Keep the gain with {UPDATE}."
    elif golden.operators != now.operators and all(figure.verdict != "worse" for figure in found):
        yield f"The operators changed ({_operator_changes(golden, now)}). Record that with {UPDATE}."
    if now.builds and golden.tensorrt and not golden.builds:
        yield f"It now builds with TensorRT. Keep that with {UPDATE}."
    if golden.tensorrt != now.tensorrt:
        then, here = (structure.tensorrt or "no builder" for structure in (golden, now))
        yield f"TensorRT's figures are not comparable: the golden was recorded with {then}, and this run has {here}."


def over_budget(now: Structure, budget: Mapping[str, Any]) -> Iterator[Failure]:
    for name, value in now.figures.items():
        if value > budget.get(name, value):
            excess = f"{value - budget[name]:,} over its budget of {budget[name]:,}"
            yield Failure("budget", f"The figure {name} is {value:,}, which is {excess}.")


def too_slow(timing: Timing) -> Iterator[Failure]:
    """Only when the whole confidence interval is above the budget, so that a noisy machine cannot fail it."""
    ratio = timing.ratio
    if ratio.low > timing.budget * (1 + _LATENCY_SLACK):
        measured = f"{ratio.ratio:.2f} times the original's time (95% interval {ratio.low:.2f} to {ratio.high:.2f})"
        yield Failure("budget", f"It takes {measured}, and its budget is {timing.budget:g}.")


def _change(figure: Figure) -> str:
    assert figure.golden is not None and figure.now is not None
    direction = "rose" if figure.now > figure.golden else "fell"
    return f"{figure.name} {direction} by {abs(figure.now - figure.golden):,}, from {figure.golden:,} to {figure.now:,}"


def _operator_changes(golden: Structure, now: Structure) -> str:
    steps = {op: now.operators.get(op, 0) - golden.operators.get(op, 0) for op in {**golden.operators, **now.operators}}
    largest = sorted(filter(steps.__getitem__, steps), key=lambda op: (-abs(steps[op]), op))
    listed = [f"{op} {steps[op]:+,}" for op in largest[:_MAX_OPERATORS]]
    if len(largest) > _MAX_OPERATORS:
        listed.append("...")
    return ", ".join(listed) or "the same operators"
