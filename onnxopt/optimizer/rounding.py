"""Tells rounding from a wrong rewrite, by how far the original's own outputs move when it is rounded otherwise.

The original is run with ONNX Runtime's optimizations on, and then with its weights nudged in their last bit.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterable, Iterator

import numpy as np
from onnx import TensorProto

from onnxopt import graph
from onnxopt.graph import Array, Model, Node, Tensor, Value
from onnxopt.runtime.comparison import Difference, Tolerance
from onnxopt.runtime.reference import Case, Differences, Reference, RunSpec
from onnxopt.runtime.runner import RunError
from onnxopt.session import Session

_MOST_ROUNDING = 1e-3  # of an output's scale; a larger change is not put down to rounding
_LOST = 0.25  # of an output's scale
_MARGIN, _NUDGES = 4, 3
_MARGIN_ON_ONE_SAMPLE = 32  # a few runs on one sample can all happen to move little
_WEIGHT_OPERANDS = {
    **dict.fromkeys(("Conv", "ConvTranspose", "Gemm", "MatMul"), slice(2)),
    **dict.fromkeys(("GRU", "LSTM", "RNN"), slice(1, 3)),
    "Einsum": slice(None),
}
_COPIES = ("Concat", "Flatten", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze")
"""Exporters leave these between a weight and its reader."""


def is_rounding(found: Difference, case: Case, moves: Iterable[Differences]) -> bool:
    """Whether rounding moves this output of the original nearly as far on some sample, and noticeably on this one.

    Where a Softmax has a near tie, one or two elements amplify a last bit, by an amount that is a matter of luck. Among
    many samples one will be unlucky, so all of them show how far rounding can go. A sample on which the original stays
    still is held to that, so a rewrite that is wrong on every sample, or in one branch, still fails.
    """
    if not 0 < found.max_rel < _MARGIN * _MOST_ROUNDING:
        return False
    on_any_sample = on_this_sample = 0.0
    for table in moves:
        small = {path: row[found.output].max_rel for path, row in table.items()}
        small = {path: move for path, move in small.items() if move < _MOST_ROUNDING}
        on_any_sample = max([on_any_sample, *small.values()])
        on_this_sample = max(on_this_sample, small.get(case.sample.path, 0))
        if found.max_rel <= min(_MARGIN * on_any_sample, _MARGIN_ON_ONE_SAMPLE * on_this_sample):
            return True
    return False


def is_amplified(found: Difference, case: Case, moves: Iterator[Differences], is_quantized: bool) -> bool:
    """Whether the original moves about as far, both by the runtime's optimizations and by a nudge of its weights.

    Then the sample can tell no right rewrite from a wrong one. The runtime's optimizations alone might have a defect
    of their own. Quantized activations are known to amplify a last bit, so there the nudge is enough.

    Once rounding has changed much of an output, the height of the largest error is a matter of luck. The one run with
    the runtime's optimizations then shows only that the output is lost, and the nudges say how far it can go.
    """

    def move_in(table: Differences) -> Difference | None:
        return table.get(case.sample.path, {}).get(found.output)

    def moves_as_far(table: Differences) -> bool:
        own = move_in(table)
        return bool(own and own.max_rel >= _MOST_ROUNDING and found.max_abs <= _MARGIN * own.max_abs < math.inf)

    by_runtime = next(moves)
    if not by_runtime:
        return False
    own = move_in(by_runtime)
    is_lost = own is not None and _LOST <= own.max_rel < math.inf
    needs_only_nudge = is_quantized or case.is_untied or is_lost
    return (needs_only_nudge or moves_as_far(by_runtime)) and any(map(moves_as_far, moves))


class Rounding:
    """The original, rounded in other ways. Each run is made when it is first needed."""

    def __init__(self, session: Session, reference: Reference) -> None:
        self._session, self._reference = session, reference
        self._moves: list[Differences] = []

    @functools.cached_property
    def optimized_original(self) -> Reference | None:
        """The original's answers with the runtime's optimizations on. None if it does not survive them."""
        session, trial = self._session, RunSpec(self._session.file, "Running the original", optimize=True)
        with contextlib.suppress(RunError):
            return session.child.call(self._reference.tied().answered_by, trial, session.new_folder())
        return None

    def moves(self) -> Iterator[Differences]:
        """How far the outputs move: first by the runtime's optimizations, and then by each nudge."""
        for index in range(1 + _NUDGES):
            if index == len(self._moves):
                self._moves.append(self._by_nudge(index - 1) if index else self._by_runtime())
            yield self._moves[index]

    def _by_runtime(self) -> Differences:
        optimized = self.optimized_original
        return self._reference.differences_from(optimized) if optimized else {}

    def _by_nudge(self, seed: int) -> Differences:
        session = self._session
        if not nudge(model := graph.load(session.file), seed):
            return {}
        with session.saved(model) as file, contextlib.suppress(RunError):
            trial = RunSpec(file, "Running the original with nudged weights")
            return session.child.call(self._reference.judge, trial, Tolerance(), progress=session.progress).differences
        return {}


def nudge(model: Model, seed: int) -> bool:
    """Move the fp32 weights up, down or not at all. Says whether there are any.

    Those of the normalizations count too, since a quantized model may have no others.
    """
    operands = [value for node in model.graph.walk() for value in _weight_operands(node)]
    found = False
    for index, value in enumerate(list(_sources(operands))):
        weights = value.const or value.default
        if not weights or weights.dtype != TensorProto.FLOAT:
            continue
        moved = Tensor.derived(weights.shape, functools.partial(_nudged, (seed, index)), weights)
        if value.producer:  # a Constant node would be saved with its own tensor
            value.producer.graph.replace(value, Value(const=moved))
        elif value.const:
            value.const = moved
        else:
            value.default = moved
        found = True
    return found


def _weight_operands(node: Node) -> list[Value]:
    if node.op.endswith("Normalization"):
        return node.inputs
    return node.inputs[_WEIGHT_OPERANDS.get(node.op, slice(0))]


def _sources(values: list[Value]) -> Iterator[Value]:
    """The values that these are copies of, each once."""
    pending, seen = values[::-1], set[Value]()
    while pending:
        value = pending.pop()
        if value in seen:
            continue
        seen.add(value)
        if copy := value.made_by(*_COPIES):
            pending += copy.inputs
        else:
            yield value


def _nudged(seed: tuple[int, int], weights: Array) -> Array:
    with np.errstate(all="ignore"):
        towards = weights * np.random.default_rng(seed).integers(0, 3, weights.shape, np.int8)
        return np.where(np.isfinite(weights), np.nextafter(weights, towards), weights)
