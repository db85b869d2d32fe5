"""The sizes that are worked out from a graph are ones at which ONNX Runtime runs it, and no others."""

import numpy as np
import pytest

from onnxopt.data.generation import generate
from onnxopt.options import InputOptions
from onnxopt.session import Session
from tests.support import parse, session

PATCHES = """g (float[n, 3, h, w] x) => (float[n, 8, 196] y)
<float[8, 3, 16, 16] k = ?, float[8, 196] places = ?, int64[3] flat = {0, 0, -1}>
{ p = Conv <strides = [16, 16]> (x, k)  f = Reshape (p, flat)  y = Add (f, places) }"""
SKIP = """g (float[n, 2, h, w] x) => (float[n, 4, h, w] y) <float[4] up = {1, 1, 24, 24}>
{ p = MaxPool <kernel_shape = [24, 24], strides = [24, 24]> (x)  r = Resize (p, , up)  y = Concat <axis = 1> (x, r) }"""

NEEDS = {
    "channels against weights": (
        "g (float[n, c, h, w] x) => (float[n, 6, a, b] y) <float[6, 5, 3, 3] k = ?> { y = Conv <group = 2> (x, k) }",
        {"c": 10},
    ),
    "a contraction": ("g (float[n, k] x) => (float[n, 2] y) <float[77, 2] w = ?> { y = MatMul (x, w) }", {"k": 77}),
    "a flattened image before a Gemm": (
        """g (float[1, 3, h, w] x) => (float[1, 2] y) <float[2, 2352] k = ?>
        { f = Flatten (x)  y = Gemm <transB = 1> (f, k) }""",
        {"h": 28, "w": 28},
    ),
    "an Einsum": (
        'g (float[n, k] x) => (float[n] y) <float[13] w = ?> { y = Einsum <equation = "nk,k->n"> (x, w) }',
        {"k": 13},
    ),
    "a fixed number of patches": (PATCHES, {"h": 224, "w": 224}),
    "a skip around a stride": (SKIP, {"h": 216, "w": 216}),
    "heads": (
        "g (float[1, d] x) => (float[1, e, 48] y) <int64[3] s = {1, -1, 48}> { y = Reshape (x, s) }",
        {"d": 144},
    ),
    "blocks": (
        "g (float[1, 1, h, w] x) => (float[1, 25, a, b] y) { y = SpaceToDepth <blocksize = 5> (x) }",
        {"h": 225},
    ),
    "a long window": (
        "g (float[1, 1, t] x) => (float[1, 1, u] y) <float[1, 1, 400] k = ?> { y = Conv <strides = [160]> (x, k) }",
        {"t": 400},
    ),
    "a table of positions": (
        """g (float[1, t, 2] x) => (float[1, t, 2] y) <float[40, 2] table = ?, int64 zero = {0}, int64 one = {1}>
        { s = Shape (x)  t = Gather (s, one)  r = Range (zero, t, one)  p = Gather (table, r)  y = Add (x, p) }""",
        {"t": 40},
    ),
    "a TopK": (
        "g (float[t] x) => (float[300] y, int64[300] i) <int64[1] k = {300}> { y, i = TopK (x, k) }",
        {"t": 300},
    ),
    "parts of given sizes": (
        "g (float[t] x) => (float[4] a, float[80] b) <int64[2] s = {4, 80}> { a, b = Split (x, s) }",
        {"t": 84},
    ),
    "a recurrence's state": (
        """g (float[t, n, f] x, float[d, m, s] h) => (float[t, 1, n, 5] y) <float[1, 5, 7] w = ?, float[1, 5, 5] r = ?>
        { y = RNN <hidden_size = 5> (x, w, r, , , h) }""",
        {"f": 7, "d": 1, "s": 5},
    ),
    "the body of a function": (
        """<ir_version: 10, opset_import: ["" : 18, "my" : 1]>
        g (float[n, k] x) => (float[n, 2] y) <float[21, 2] w = ?> { y = my.Dense (x, w) }
        <domain: "my", opset_import: ["" : 18]> Dense (a, b) => (c) { c = MatMul (a, b) }""",
        {"k": 21},
    ),
}


def recipe_of(text):
    return Session(parse(text), InputOptions()).generator({})


def runs(model, generator, sizes):
    try:
        model.run(None, generate(generator.specs, sizes))
    except Exception:
        return False
    return True


@pytest.mark.parametrize(("text", "needed"), NEEDS.values(), ids=NEEDS)
def test_the_model_runs_at_the_first_sizes_of_each_kind(text, needed):
    model, generator = session(parse(text)), recipe_of(text)
    typical, small = generator.space.typical(), next(generator.candidates())
    assert needed.items() <= typical.items()
    second = next(generator.space.others(small), small)
    for sizes in (typical, small, second, *generator.space.span(typical)):
        assert runs(model, generator, sizes), sizes


@pytest.mark.parametrize("name", ["heads", "a long window", "a table of positions", "a TopK", "a contraction"])
def test_a_conflict_is_found_just_where_the_model_fails(name):
    text, needed = NEEDS[name]
    model, generator = session(parse(text)), recipe_of(text)
    ((symbol, size),) = needed.items()
    for other in (size - 2, size - 1, size, size + 1, size + 48):
        sizes = generator.space.typical() | {symbol: other}
        assert runs(model, generator, sizes) == (not generator.conflict(sizes)), sizes


def test_what_a_dimension_accepts():
    def accepted(text, name):
        space = recipe_of(text).space
        found = space.accepted(name, space.typical())
        return found.least, found.greatest, found.step

    assert accepted(SKIP, "h") == (24, None, 24)
    assert accepted(SKIP, "n") == (1, None, 1)
    assert accepted(NEEDS["a table of positions"][0], "t") == (1, 40, 1)


def test_two_sizes_that_broadcast_are_equal_rather_than_one():
    space = recipe_of("g (float[2, a] x, float[2, b] z) => (float[2, c] y) { y = Add (x, z) }").space
    assert space.typical({"a": 9}) == {"a": 9, "b": 9}
    assert not space.conflict({"a": 9, "b": 1})


def test_a_name_that_is_an_expression_counts_unless_the_graph_says_otherwise():
    header = 'g (float[2, p] x, float[2, s] z, float[2, "p + s"] m) => (float[2, c] y)'
    assert recipe_of(header + "{ y = Concat <axis = 1> (x, z, m) }").space.typical({"p": 7, "s": 3})["p + s"] == 10
    assert recipe_of(header + "{ y = Concat <axis = 0> (x, m) }").space.typical({"p": 7, "s": 3})["p + s"] == 7


def test_a_length_is_valid_for_the_input_that_it_is_named_after():
    generator = recipe_of(
        """g (float[n, t] audio, int64[n] audio_lengths, float[n, u] text, int64[n] text_lengths) => (float[n, t] y)
        { y = Neg (audio) }"""
    )
    feed = generate(generator.specs, {"n": 2, "t": 40, "u": 8})
    np.testing.assert_array_equal([feed["audio_lengths"], feed["text_lengths"]], [[40, 30], [8, 6]])
