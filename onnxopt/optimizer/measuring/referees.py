"""Deciding doubtful rewrites by their time in ONNX Runtime, and deciding them the same way again."""

from __future__ import annotations

import shutil
import time
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace

import numpy as np
from onnx import helper

from onnxopt import graph, pipeline
from onnxopt.errors import OnnxoptError
from onnxopt.graph import Array
from onnxopt.passes.engine.blocks import Block, Example
from onnxopt.passes.engine.review import Doubt, Evidence
from onnxopt.pipeline import Plan
from onnxopt.runtime import ort
from onnxopt.runtime.duel import Score, Terms, duel
from onnxopt.runtime.isolation import progress_bar
from onnxopt.session import Workspace

_BUDGET_SECONDS = 14.0
_BLOCK_SECONDS, _BLOCK_LIMIT_SECONDS = 0.15, 1.0
_LARGEST_BLOCK_BYTES = 1 << 28
_MARGIN = 0.02  # of the block's time


@dataclass(frozen=True)
class Replay:
    overruled: frozenset[Doubt]

    @property
    def hears_appeals(self) -> bool:
        return any(doubt.is_appeal for doubt in self.overruled)

    def overrules(self, doubt: Doubt, evidence: Evidence) -> bool:
        return doubt in self.overruled


class Stopwatch:
    """Times one block of each kind, until its budget is spent. Where timing cannot tell, the estimate stands."""

    hears_appeals = True

    def __init__(self, workspace: Workspace, plan: Plan, weight_bytes: int) -> None:
        self._workspace = workspace
        self._lowering = replace(plan, passes=("annotate",), skip=(), force=(), trace=False)
        self._terms = Terms(_BLOCK_SECONDS, _BLOCK_LIMIT_SECONDS, other_weights=weight_bytes)
        self._spent = 0.0
        self._scores: dict[Hashable, Score | None] = {}
        self._answers: dict[Doubt, bool] = {}

    @property
    def blocks_timed(self) -> int:
        return sum(score is not None for score in self._scores.values())

    def replay(self) -> Replay:
        return Replay(frozenset(doubt for doubt, answer in self._answers.items() if answer))

    def overrules(self, doubt: Doubt, evidence: Evidence) -> bool:
        if doubt not in self._answers:
            score = self._score(doubt, evidence)
            says_otherwise = score and (score.shows_gain if doubt.is_appeal else score.shows_loss)(_MARGIN)
            self._answers[doubt] = bool(says_otherwise)
        return self._answers[doubt]

    def _score(self, doubt: Doubt, evidence: Evidence) -> Score | None:
        likeness = evidence.likeness()
        if likeness not in self._scores and self._spent < _BUDGET_SECONDS:
            self._workspace.say(f"Measuring {progress_bar(self._spent / _BUDGET_SECONDS)} {doubt.rewrite.pass_name}")
            start, block = time.monotonic(), evidence.block()
            self._scores[likeness] = self._time(block) if block and _is_affordable(block) else None
            self._spent += time.monotonic() - start
        return self._scores.get(likeness)

    def _time(self, block: Block) -> Score | None:
        """A block can fail on made-up inputs, or lack a size that only the whole model knows."""
        folder = self._workspace.new_folder()
        try:
            for name, model in (("before", block.before), ("after", block.after)):
                pipeline.run(model, self._lowering, ort.evaluate)
                graph.save(model, folder / name)
            feed = made_up_feed(block.inputs)
            return self._workspace.child.call(duel, folder / "before", folder / "after", feed, self._terms)
        except OnnxoptError:
            return None
        finally:
            shutil.rmtree(folder)


def _is_affordable(block: Block) -> bool:
    weights = {value.const for node in block.after.graph.nodes for value in node.inputs if value.const}
    inputs = sum(4 * int(np.prod(example.shape)) for example in block.inputs.values())
    return inputs + sum(tensor.nbytes for tensor in weights) <= _LARGEST_BLOCK_BYTES


def made_up_feed(inputs: Mapping[str, Example]) -> dict[str, Array]:
    rng = np.random.default_rng(0)
    return {name: _made_up(example, rng) for name, example in inputs.items()}


def _made_up(example: Example, rng: np.random.Generator) -> Array:
    """An integer may be an index, so it is 0."""
    dtype = helper.tensor_dtype_to_np_dtype(example.dtype)
    if example.elements is not None:
        return np.array(example.elements).astype(dtype).reshape(example.shape)
    if dtype.kind == "f":
        return np.asarray(rng.standard_normal(example.shape, np.float32), dtype)
    return np.zeros(example.shape, dtype)
