import random
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from onnxopt import graph
from onnxopt.arguments import parse_dim, parse_order, parse_shape, parse_shapes
from onnxopt.data.generation import generate
from onnxopt.data.interface import input_specs
from onnxopt.data.meaning import declared_space, with_meaning
from onnxopt.data.specs import resolve_sizes
from onnxopt.errors import InputError
from onnxopt.precision.arithmetic import precision_of
from tests.examples import AFFINE, load_feeds, normal, parse, reference_of, write


def specs_of(text, **weights):
    return input_specs(graph.from_proto(parse(text, **weights)))


def recorded(path, text, *given, **weights):
    file = write(path / "m.onnx", text, **weights)
    return reference_of(file, given)


@pytest.mark.parametrize("text", ["in:0:1x3x8", "in:0:1,3,8", "in:0:[1, 3, 8]"])
def test_shape_spellings(text):
    assert parse_shape(text) == ("in:0", (1, 3, 8))


@pytest.mark.parametrize(("text", "order"), [("nhwc", (0, 2, 3, 1)), ("NWC", (0, 2, 1)), ("1,0", (1, 0))])
def test_order_spellings(text, order):
    assert parse_order(text) == order


@pytest.mark.parametrize("text", ["nchw4", "nc32hw32", "0,1,1", "1,2", "nhhc", ""])
def test_an_order_must_be_a_permutation(text):
    with pytest.raises(InputError, match="not a permutation"):
        parse_order(text)


@pytest.mark.parametrize("parser", [parse_shape, lambda text: parse_shapes(text)[-1], parse_dim, parse_order])
def test_fuzzed_flags_parse_or_say_why_not(parser):
    rng, accepted = random.Random(0), 0
    pieces = [*"x:=,[]()- 0123nhwc²٣\0\n", "a:", "a=", "9" * 5000]
    for _ in range(5000):
        try:
            result = parser("".join(rng.choices(pieces, k=rng.randrange(7))))
        except InputError:
            continue
        accepted += 1
        assert all(type(n) is int and n >= 0 for n in (result if parser is parse_order else result[1]))
    assert accepted > 10


def test_unnamed_dimensions_are_symbols_of_their_own():
    specs = specs_of("g (float[?, -1, n] x, float[n] z) => (float[n] y) { y = Neg (z) }")
    assert resolve_sizes(specs, {"x": (1, 2, 3)}) == {"x[0]": 1, "x[1]": 2, "n": 3}
    with pytest.raises(InputError, match="both 3 and 4"):
        resolve_sizes(specs, {"x": (1, 2, 3), "z": (4,)})


def test_generated_indices_masks_and_switches_suit_their_uses():
    specs = specs_of(
        """g (int64[1, 400] ids, int64[1, 8] mask, int64 rate, int64[1] lengths) => (float[400, 2] y, bool z)
        <int64[1] flat = {-1}, int64 k = {16000}>
        { f = Reshape (ids, flat) y = Gather (table, f) z = Equal (rate, k) }""",
        table=normal(7, 2),
    )
    feed = generate(with_meaning(specs, declared_space(specs)), {})
    assert set(feed["ids"].flat) == set(range(7))
    assert feed["mask"].tolist() == [[1, 1, 1, 1, 1, 1, 0, 0]]
    assert (feed["rate"], feed["lengths"]) == (16000, [400])


def test_generated_inputs_have_a_size_limit():
    with pytest.raises(InputError, match="GiB at most"):
        generate(specs_of(AFFINE), {"n": 10**12})


def test_sizes_are_found_that_the_strides_accept(tmp_path):
    text = """g (float[n, 1, h, w] x) => (float[n, 1, h, w] y)
    { down = SpaceToDepth <blocksize = 32> (x) y = DepthToSpace <blocksize = 32> (down) }"""
    sizes = [case.sizes for case in recorded(tmp_path, text).cases]
    assert sizes == [{"n": 1, "h": 64, "w": 64}, {"n": 2, "h": 96, "w": 96}]


def test_dimensions_that_must_be_equal_are_found(tmp_path):
    text = "g (float[?, ?] x, float[2, ?, 1] s) => (float[?, ?] y) <int64 i = {0}> { h = Gather (s, i) y = Concat <axis = 1> (x, h) }"  # noqa: E501
    assert [case.feed["s"].shape for case in recorded(tmp_path, text).cases] == [(2, 1, 1), (2, 2, 1)]


def test_a_given_feed_is_also_run_at_another_size(tmp_path):
    given, stretched = recorded(tmp_path, AFFINE, {"x": normal(1, 3)}).cases
    np.testing.assert_array_equal(stretched.feed["x"], np.tile(given.feed["x"], (2, 1)))


def test_noise_is_turned_down_where_an_input_scales_it(tmp_path):
    text = """g (float[4] x, float[2] scales) => (float[4] y) <int64 i = {1}>
    { r = RandomNormalLike (x) s = Gather (scales, i) n = Mul (r, s) y = Add (x, n) }"""
    assert not recorded(tmp_path, text).random
    assert recorded(tmp_path, text, {"x": normal(4), "scales": normal(2)}).random == ["y"]


@pytest.mark.parametrize(
    ("body", "precision"),
    [
        ("y = Neg (x)", "fp32"),
        ("h = Cast <to = 10> (x) y = Cast <to = 1> (h)", "fp16"),
        ("q, y, z = DynamicQuantizeLinear (x)", "int8"),
    ],
)
def test_the_coarsest_precision(body, precision):
    assert precision_of(graph.from_proto(parse(f"g (float x) => (float y) {{ {body} }}"))) == precision


@pytest.fixture
def feed_files(tmp_path):
    x = normal(2, 3)
    np.savez(tmp_path / "feed.npz", x=x)
    np.save(tmp_path / "feed.npy", x)
    (tmp_path / "test_data_set_0").mkdir()
    onnx.save_tensor(numpy_helper.from_array(x), tmp_path / "test_data_set_0" / "input_0.pb")
    return tmp_path


@pytest.mark.parametrize("name", ["feed.npz", "feed.npy", "test_data_set_0", "."])
def test_feed_formats(feed_files, name):
    (feed,) = load_feeds(feed_files / name, specs_of(AFFINE), [])
    np.testing.assert_array_equal(feed["x"], normal(2, 3))


def test_json_that_polygraphy_wrote():
    _, second = load_feeds(Path(__file__).with_name("polygraphy_inputs.json"), specs_of(AFFINE), [])
    np.testing.assert_array_equal(second["x"], np.arange(6).reshape(2, 3))


def test_pickles_are_refused(tmp_path):
    np.savez(tmp_path / "feed.npz", x=np.array([{}], object))
    with pytest.raises(InputError, match="pickled"):
        load_feeds(tmp_path / "feed.npz", specs_of(AFFINE), [])


@pytest.mark.parametrize("name", ["feed.npz", "feed.npy", "test_data_set_0/input_0.pb"])
def test_damaged_feeds_load_or_say_why_not(feed_files, name):
    rng, file, specs, refused = random.Random(0), feed_files / name, specs_of(AFFINE), 0
    whole = file.read_bytes()
    for _ in range(150):
        damaged = bytearray(whole[: rng.choice([len(whole), rng.randrange(1, len(whole))])])
        damaged[rng.randrange(len(damaged))] ^= 1 << rng.randrange(8)
        file.write_bytes(damaged)
        try:
            assert load_feeds(feed_files / name.partition("/")[0], specs, [])[0]["x"].shape[1] == 3
        except InputError:
            refused += 1
    assert refused > 50


@pytest.mark.parametrize(
    ("text", "shapes"),
    [
        ("a:2x4,b:2x8", {"a": (2, 4), "b": (2, 8)}),
        ("a:2,4, b:[2,8],c:scalar,d:[]", {"a": (2, 4), "b": (2, 8), "c": (), "d": ()}),
        ("'in:0':1x3,\"a,b:1\":7", {"in:0": (1, 3), "a,b:1": (7,)}),
        ("in:0:1x3,in:1:5", {"in:0": (1, 3), "in:1": (5,)}),
        ("0:1x3,1:1x4", {"0": (1, 3), "1": (1, 4)}),
        ("my input, raw:1,3,224", {"my input, raw": (1, 3, 224)}),
    ],
)
def test_lists_of_shapes_as_trtexec_has_them(text, shapes):
    assert dict(parse_shapes(text)) == shapes
