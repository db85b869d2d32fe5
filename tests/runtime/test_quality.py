"""The measures of a lossy model, on outputs whose right figures can be worked out."""

import numpy as np
import pytest

from onnxopt.errors import InputError
from onnxopt.layout.output_facts import OutputFacts
from onnxopt.runtime import quality
from onnxopt.runtime.quality import Bounds
from tests.quantization.models import normal


def measured(want, got, name="y", sample=None, facts=None, **kinds):
    want, got = ({name: each if isinstance(each, list) else np.asarray(each)} for each in (want, got))
    metrics = quality.survey(lambda: [want], {name: facts or OutputFacts()}, kinds)
    (found,) = quality.measure(metrics, [(sample or {}, want, got)])
    return found


def test_a_shared_mean_does_not_flatter_features():
    found = measured(normal(50, 64) + 100, normal(50, 64, seed=1) + 100)
    assert found.kind == "features"
    assert abs(found.cosine) < 0.1


def test_the_cosine_of_a_small_error_is_the_usual_one():
    want = normal(500, 64)
    assert measured(want, want + 0.1 * normal(500, 64, seed=1)).cosine == pytest.approx(0.995, abs=3e-4)


def test_a_change_of_length_counts():
    assert measured(normal(50, 64), 1.2 * normal(50, 64)).cosine == pytest.approx(0.98, abs=2e-3)


def test_a_measure_that_is_nan_is_out_of_bounds():
    found = quality.Quality("y", "features", rows=1, error=1e30, cosine=np.nan)
    assert found.misses(Bounds()) and found.used(Bounds()) > 1


def test_a_near_tie_agrees_and_a_clear_loser_does_not():
    want = np.array([[0.5, 0.4, 0.1], [0.8, 0.1, 0.1]], np.float32)
    got = np.array([[0.4, 0.5, 0.1], [0.1, 0.8, 0.1]], np.float32)
    for found in measured(want, got), measured(np.log(want), np.log(got) + 7, y="scores"):
        assert (found.kind, found.agreement, found.cosine) == ("scores", 0.5, None)
        assert found.overlap == pytest.approx((0.9 + 0.3) / 2)
        assert "overlap 0.6000 is under 0.95" in found.misses(Bounds(agreement=0.5))


def test_logits_are_read_as_a_choice_and_as_tags():
    want = 3 * normal(50, 8)
    assert measured(want, want + 4, "logits").agreement < 0.7
    assert not measured(want, want + 4, "logits", logits="scores").misses(Bounds())
    likeliest = np.where(want == want.max(1, keepdims=True), 20, np.minimum(want, 8))
    assert measured(likeliest, np.where(likeliest > 6, 40 - likeliest, likeliest), y="tags").agreement == 1


def test_labels_must_be_equal():
    assert measured(np.int64([1, 2, 3, 4]), np.int64([1, 2, 3, 5])).agreement == 0.75
    assert measured(np.array(["a", "b"]), np.array(["a", "c"])).agreement == 0.5


def test_a_rare_label_counts_as_much_as_a_common_one():
    want = np.arange(10_000) < 100
    assert measured(want, np.arange(10_000) < 80).agreement == pytest.approx(1 - 0.1 / 2, abs=2e-3)


def test_one_score_to_a_row_is_judged_by_its_values_and_their_order():
    want = normal(50, 1)
    found = measured(want, -want)
    assert (found.cosine < -0.8, found.agreement < 0.1) == (True, True)
    assert measured(want, want + 1).agreement == 1
    assert measured(want, want + 1).cosine < 0.6


def test_a_single_number_is_judged_by_its_error():
    assert measured(np.float32([[3]]), np.float32([[4]])).cosine == pytest.approx(1 - (1 / 3) ** 2 / 2)


@pytest.mark.parametrize("fill", [-1e4, -1e9, np.finfo(np.float32).min, -np.inf, 1e6])
@pytest.mark.parametrize("share", [0.2, 0.7])
def test_masked_values_carry_nothing(fill, share):
    is_masked = np.random.default_rng(0).random((200, 16)) < share
    want, noise = normal(200, 16), 0.1 * normal(200, 16, seed=1)
    found = measured(np.where(is_masked, np.float32(fill), want), np.where(is_masked, np.float32(fill), want + noise))
    assert found.cosine == pytest.approx(0.995, abs=1.5e-3)


def test_a_mask_may_take_another_fill_but_not_vanish():
    want = np.where(normal(50, 16, seed=1) > 0, np.float32(-1e9), normal(50, 16))
    assert not measured(want, np.maximum(want, -16384)).misses(Bounds())
    assert measured(want, np.maximum(want, -2)).misses(Bounds())


def test_large_values_beside_a_small_one_are_no_fills():
    want = np.linspace(60, 640, 40, dtype=np.float32).reshape(20, 2)
    want[0] = 1
    assert not measured(want, want + 2).misses(Bounds())
    assert measured(want, want + np.float32([0, 90])).misses(Bounds())


def test_padding_does_not_dilute_the_error():
    want, noise = normal(1, 1000, 16), 0.2 * normal(1, 1000, 16, seed=1)
    is_real = np.arange(1000)[None, :, None] < 50
    facts = OutputFacts(channel_axis=-1)
    zeroed = measured(want * is_real, (want + noise) * is_real, facts=facts)
    arbitrary = measured(want, want + noise * is_real, sample={"pad": ~is_real[..., 0]}, facts=facts)
    assert (zeroed.cosine, arbitrary.cosine) == pytest.approx((0.98, 0.98), abs=4e-3)


def test_constant_channels_neither_help_nor_hide_damage():
    want = np.concatenate([normal(200, 2), np.full((200, 30), 5, np.float32)], 1)
    noise = np.pad(0.2 * normal(200, 2, seed=1), [(0, 0), (0, 30)])
    assert measured(want, want + noise).cosine < 0.985
    assert measured(want, want * (np.arange(32) != 9)).misses(Bounds())


def test_sequences_and_maps_are_measured():
    want = [{"a": 0.9, "b": 0.1}, {"a": 0.2, "b": 0.8}]
    assert measured(want, want[::-1]).agreement == 0
    assert measured([normal(9, 4), normal(5, 4)], [normal(9, 4), -normal(5, 4)]).cosine < 0.5


@pytest.mark.parametrize("got", [np.full((4, 8), np.nan, np.float32), normal(3, 8)], ids=["nan", "shape"])
def test_a_broken_output_keeps_nothing(got):
    assert measured(normal(4, 8), got).cosine == 0


def test_the_user_says_how_to_read_an_output():
    assert measured(normal(4, 8), normal(4, 8), y="scores").overlap == 1
    with pytest.raises(InputError, match="no rows of floats"):
        measured(np.int64([1, 2]), np.int64([1, 2]), y="scores")


def test_a_margin_counts_samples_that_disagree_against_a_model():
    runs = [({}, {"y": np.array([1])}, {"y": np.array([label])}) for label in (1, 1, 1, 0)]
    metrics = quality.survey(lambda: [runs[0][1]], {}, {})
    assert [quality.measure(metrics, runs, margin)[0].agreement for margin in (0, 1)] == [0.75, pytest.approx(0.5)]
