"""Small structures that TensorRT refuses although an exact rewrite builds. They are written as the hazards are."""

from pathlib import Path

import pytest

import onnxopt
from onnxopt.commands.diagnosis import OPTIMIZE
from tests.support import feeds, is_valid, session
from tests.tensorrt_support import RANGE, blockers
from tests.test_hazards import GROWTH_ALLOWED, all_feeds, assert_close, interface, optimized, read_case

CASES = sorted(Path(__file__).with_name("refused").glob("*.onnxtxt"))


@pytest.fixture(scope="module", params=CASES, ids=lambda path: path.stem)
def case(request, tmp_path_factory):
    """The model as it was given, the model for TensorRT, and what the comments set."""
    before, given = read_case(request.param)
    path = tmp_path_factory.mktemp("refused") / "result.onnx"
    return before, optimized(before, given.get("options", ""), "tensorrt", path), given


def test_the_outputs_are_unchanged(case):
    before, after, given = case
    assert is_valid(after) or not is_valid(before)
    assert interface(after) == interface(before)
    assert after.ByteSize() <= before.ByteSize() + GROWTH_ALLOWED
    original, result = session(before), session(after)
    for feed in all_feeds(before):
        assert_close(original.run(None, feed), result.run(None, feed), given.get("tolerance"))


def test_it_builds_for_a_range_of_sizes(case, builder):
    before, after, _ = case
    examples = list(feeds(before, RANGE))
    shapes = builder.output_shapes(after, examples)
    for output, expected in zip(before.graph.output, session(before).run(None, examples[0]), strict=True):
        sizes = zip(shapes[output.name], expected.shape, strict=True)
        assert all(found in (size, -1) for found, size in sizes), output.name
    assert not blockers(after)


def test_the_original_is_blocked_just_if_it_does_not_build_and_the_remedy_is_to_optimize(case, builder):
    before, _, _ = case
    found = onnxopt.inspect(before).blockers
    assert bool(found) == bool(builder.refusal(before))
    assert {blocker.remedy for blocker in found} <= {OPTIMIZE}
