"""A referee sees each doubtful rewrite's block, and has the last word on it."""

import numpy as np
import pytest

from onnxopt import graph, pipeline
from onnxopt.optimizer.measuring.referees import made_up_feed
from onnxopt.runtime.ort import evaluate
from tests.examples import MODELS
from tests.passes.programs import program
from tests.support import assert_same, check, ops, session

DENSE = "x[1,128,384]: MatMul(Relu(MatMul(x, V[384,1536])), W[1536,384])"
WIDE = "uint8 x[1,128,16,16]: Conv<pads=[1,1,1,1]>(Cast<to=1>(x), W[128,128,3,3])"
"""Winograd all but pays for it."""


class Referee:
    hears_appeals = True

    def __init__(self, vetoes=False, upholds=False):
        self.answers, self.blocks, self.kinds = {False: vetoes, True: upholds}, [], []

    def overrules(self, doubt, evidence):
        self.blocks.append(evidence.block())
        self.kinds.append(evidence.likeness())
        return self.answers[doubt.is_appeal]


def count(op, text, referee):
    return ops(check(program(text), target="ort-cpu", at=[(1,)], referee=referee))[op]


def test_a_veto_refuses_what_the_estimate_accepts():
    assert (count("Conv", DENSE, Referee()), count("Conv", DENSE, Referee(vetoes=True))) == (2, 0)


def test_an_appeal_keeps_what_the_estimate_narrowly_refuses():
    assert (count("Gather", WIDE, Referee()), count("Gather", WIDE, Referee(upholds=True))) == (0, 1)


def test_what_the_estimate_clearly_refuses_is_not_appealed():
    referee = Referee(upholds=True)
    assert count("Gather", WIDE.replace("128", "64"), referee) == 0
    assert not referee.blocks


def test_like_blocks_are_of_one_kind():
    layers = "; ".join(f"x{i + 1} = LayerNormalization(Add(x{i}, Tanh(x{i})), G{i}[64], B{i}[64])" for i in range(8))
    referee = Referee(vetoes=True)
    check(program(f"x0[1,64,64]: {layers}; Neg(x8)"), target="ort-cpu", referee=referee)
    assert len(referee.kinds) >= 6
    assert len(set(referee.kinds)) <= 4


@pytest.mark.parametrize("name", ["attention", "conv_block", "lstm_cell", "segmentation_head", "deployed/decoder"])
def test_both_sides_of_a_block_compute_the_same(name):
    model, referee = graph.load(MODELS / f"{name}.onnx"), Referee(upholds=True)
    original = graph.to_proto(model)
    pipeline.run(model, pipeline.Plan("ort-cpu", referee=referee), evaluate)
    assert_same(original, graph.to_proto(model), [(1, 1, 5, 4)])
    for block in referee.blocks:
        before, after = (run_at_its_examples(side, block.inputs) for side in (block.before, block.after))
        for expected in before:
            assert any(is_permuted(expected, actual) for actual in after)


def run_at_its_examples(model, inputs):
    pipeline.run(model, pipeline.Plan("ort-cpu", passes=()), evaluate)
    return session(graph.to_proto(model)).run(None, made_up_feed(inputs))


def is_permuted(a, b):
    """A rewrite may hand a value on in another layout."""
    return a.size == b.size and np.allclose(np.sort(a, None), np.sort(b, None), rtol=1e-3, atol=1e-3)
