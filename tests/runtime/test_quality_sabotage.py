"""Damage to any one channel, class or kind of row of a realistic output must break the bound. Slight noise must not."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest

from onnxopt.layout.output_facts import OutputFacts
from onnxopt.runtime import quality

SAMPLES = 12
HUGE = 2000


class Output(NamedTuple):
    """A head gives `raw` values with the channels last, and `finish` turns them into the output."""

    raw: Callable
    finish: Callable = lambda raw: raw
    axis: int = -1
    name: str = "y"
    has_probabilities: bool = False
    may_be_logits: bool = False


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def detections(rng):
    """Nearly all rows are background. One row for each class holds an object."""
    raw = rng.standard_normal((1, 600, 12))
    raw[..., 4:] -= 8
    raw[0, rng.choice(600, 8, replace=False), np.arange(4, 12)] += 10
    return raw


def decoded(raw):
    cells = np.arange(600)[:, None] * [1, 0, 0, 0] + [0, 300, 0, 0]
    return np.concatenate([sigmoid(raw[..., :4]) * [16, 16, 200, 200] + cells, sigmoid(raw[..., 4:])], -1)


def peaked(*shape, lead=7.0, first=0.5):
    """Logits with one clear winner to a row. The first class wins that share of the rows."""

    def raw(rng):
        winners = np.where(rng.random(shape[:-1]) < first, 0, rng.integers(shape[-1], size=shape[:-1]))
        return rng.standard_normal(shape) + lead * np.eye(shape[-1])[winners]

    return raw


def tokens(rng):
    """A text's length varies, channels have unlike means and scales, and one is huge in the first token."""
    raw = rng.standard_normal((1, rng.integers(20, 40), 48)) * np.geomspace(0.01, 10, 48) + np.linspace(-3, 3, 48)
    raw[:, 0, 40] = HUGE
    return raw


def masked(raw):
    return np.where((np.arange(raw.size) % 7 < 4).reshape(raw.shape), raw - 1e4, raw)


def gaussian(*shape, mean=0.0, scale=1.0):
    return lambda rng: rng.standard_normal(shape) * scale + mean


OUTPUTS = {
    "detector": Output(detections, decoded, has_probabilities=True),
    "detector with channels first": Output(detections, decoded, -2, has_probabilities=True),
    "segmentation": Output(peaked(1, 24, 24, 9, first=0.95), axis=-3, name="logits", may_be_logits=True),
    "faint segmentation": Output(gaussian(1, 24, 24, 9, scale=0.02), axis=-3, name="logits", may_be_logits=True),
    "segmentation's softmax": Output(peaked(1, 24, 24, 9, first=0.95), softmax, -3, has_probabilities=True),
    "sparse mask": Output(gaussian(1, 48, 48, 1, mean=-6, scale=2.5), sigmoid, -3, has_probabilities=True),
    "sparse mask's logits": Output(gaussian(1, 48, 48, 1, mean=-2.5), axis=-3, name="logits", may_be_logits=True),
    "classifier": Output(peaked(1, 100), name="logits", may_be_logits=True),
    "language model": Output(peaked(1, 16, 500), lambda raw: raw - 40, name="logits", may_be_logits=True),
    "recognizer": Output(peaked(1, 40, 12, first=0.8), softmax, has_probabilities=True),
    "tags": Output(gaussian(1, 20, mean=[12] + [-3] * 19, scale=2), name="logits", may_be_logits=True),
    "masked choices": Output(gaussian(10, 9), masked, may_be_logits=True),
    "tokens": Output(tokens),
    "reranker": Output(gaussian(10, 1, mean=-8), name="logits", may_be_logits=True),
    "regression": Output(gaussian(1, 3, mean=[2015, 3e5, 0.4], scale=[4, 1e5, 0.1]), may_be_logits=True),
}
DAMAGES = {
    "zeroed": lambda part, rng: np.zeros_like(part),
    "halved": lambda part, rng: (part + np.median(part)) / 2,
    "mirrored": lambda part, rng: 2 * np.median(part) - part,
    "shuffled": lambda part, rng: rng.permutation(part),
    "shifted": lambda part, rng: part + 2 * np.std(part),
    "noisy": lambda part, rng: part + 2 * np.std(part) * rng.standard_normal(part.shape),
}


class Judge:
    def __init__(self, output, knows_graph):
        self.output, self.rng = output, np.random.default_rng(0)
        self.raw = [output.raw(self.rng) for _ in range(SAMPLES)]
        self.right = [output.finish(raw) for raw in self.raw]
        is_single = self.right[0].shape[-1] == 1
        facts = OutputFacts(output.axis, is_single, output.may_be_logits, output.has_probabilities)
        self.answers = self.as_outputs(self.right)
        self.metrics = quality.survey(lambda: self.answers, {output.name: facts} if knows_graph else {}, {})

    def as_outputs(self, tensors):
        return [{self.output.name: np.moveaxis(each, -1, self.output.axis).astype(np.float32)} for each in tensors]

    def passes(self, tensors):
        runs = zip([{}] * SAMPLES, self.answers, self.as_outputs(tensors), strict=True)
        return not quality.measure(self.metrics, runs)[0].misses(quality.Bounds())

    def rows(self):
        return np.concatenate([each.reshape(-1, each.shape[-1]) for each in self.right])

    def passes_rows(self, rows):
        ends = np.cumsum([each[..., 0].size for each in self.right])[:-1]
        return self.passes(
            [part.reshape(like.shape) for part, like in zip(np.split(rows, ends), self.right, strict=True)]
        )


@pytest.fixture(params=OUTPUTS, scope="module")
def output(request):
    return OUTPUTS[request.param]


@pytest.fixture(params=[True, False], ids=["graph", "no graph"], scope="module")
def judge(output, request):
    return Judge(output, request.param)


def test_slight_noise_passes(judge):
    spread = np.median(
        np.abs(np.diff(np.concatenate([raw.reshape(-1, raw.shape[-1]) for raw in judge.raw]), axis=0)), 0
    )
    noisy = [raw + 0.02 * spread * judge.rng.standard_normal(raw.shape) for raw in judge.raw]
    assert judge.passes([judge.output.finish(raw) for raw in noisy])


@pytest.mark.parametrize("damage", DAMAGES)
def test_damage_to_any_channel_fails(judge, damage):
    width = judge.right[0].shape[-1]
    for channel in {0, width - 1, *judge.rng.integers(width, size=4)}:
        rows = judge.rows()
        is_real = (rows[:, channel] > -9000) & (rows[:, channel] != HUGE)
        rows[is_real, channel] = DAMAGES[damage](rows[is_real, channel], judge.rng)
        assert not judge.passes_rows(rows), channel


@pytest.mark.parametrize("kind", ["first", "last", "strongest", "one sample"])
def test_damage_to_any_kind_of_row_fails(judge, kind):
    damaged = []
    for index, right in enumerate(judge.right):
        rows = right.reshape(-1, right.shape[-1]).copy()
        few = max(len(rows) // 100, 1)
        chosen = {
            "first": np.arange(few),
            "last": np.arange(few) - few,
            "strongest": np.argsort(rows[:, -1])[-few:],
            "one sample": np.arange(len(rows) * (index == 5)),
        }[kind]
        rows[chosen] = judge.rows().mean(0) + 1.5 * judge.rows().std(0) * judge.rng.choice([-1, 1], rows[chosen].shape)
        damaged.append(rows.reshape(right.shape))
    assert not judge.passes(damaged)


@pytest.mark.parametrize("count", [2, 9, 60])
def test_the_loss_of_any_label_fails(count):
    rng = np.random.default_rng(0)
    right = [np.where(rng.random((1, 2000)) < 0.97, 0, rng.integers(count, size=(1, 2000))) for _ in range(SAMPLES)]
    metrics = quality.survey(lambda: [{"y": each} for each in right], {}, {})
    for label in {1, count - 1, *rng.integers(1, count, size=4)}:
        runs = [({}, {"y": each}, {"y": np.where(each == label, 0, each)}) for each in right]
        assert quality.measure(metrics, runs)[0].misses(quality.Bounds()), label
