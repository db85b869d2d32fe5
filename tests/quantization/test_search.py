"""The search among forms, on problems whose errors and costs are given."""

import numpy as np
import pytest

from onnxopt.precision.quantization.choice import used
from onnxopt.precision.request import Request
from onnxopt.precision.search import Problem, search
from onnxopt.runtime.quality import Quality


class Given(Problem):
    """Each site has an error and a cost for each level. There is no time to take a move back."""

    def __init__(self, errors, costs):
        self.errors, self.costs = errors, costs
        self.heights = [len(each) - 1 for each in costs]

    def cost_of(self, move, levels):
        return self.costs[move.site][move.level] - self.costs[move.site][levels[move.site]]

    def trial(self, levels):
        return np.array([sum(errors[level] for errors, level in zip(self.errors, levels, strict=True))])

    def may_refine(self, trials):
        return False

    def errors_by_site(self):
        return [np.array(each)[:, None] for each in self.errors]


def test_a_small_excess_does_not_send_the_largest_layer_to_floats():
    head, layer = ([0.8, 0], [10, 40]), ([0.25, 0], [4, 15])
    assert search(Given(*zip(head, layer, strict=True))) == (0, 1)


def test_a_large_excess_does():
    head, layer = ([1.6, 0], [10, 40]), ([0.25, 0], [4, 15])
    assert search(Given(*zip(head, layer, strict=True))) == (1, 0)


@pytest.mark.parametrize(
    ("agreement", "overlap", "share"),
    [(1, 0.975, 0.25), (0.985, 0.975, 0.5), (6 / 7, 0.975, 1.4), (6 / 7, 0.9, 4), (0.85, None, 5)],
)
def test_changed_decisions_fail_a_trial_and_the_overlap_says_by_how_much(agreement, overlap, share):
    output = Quality("logits", "scores", rows=7, error=0.01, agreement=agreement, overlap=overlap)
    assert used([output], Request("int8")).max() == pytest.approx(share)
