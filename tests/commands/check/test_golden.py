import json
import random
from dataclasses import replace
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from onnxopt.commands.check import golden as goldens
from onnxopt.commands.check.golden import Golden, StoredRun, Structure
from onnxopt.errors import InputError

STRUCTURE = Structure({"x": "float[N,2]"}, {"y": "float[N,2]"}, {"Relu": 1}, {"nodes": 1}, "TensorRT-RTX 1.7", True)
VALUES = {
    "strided": np.arange(6, dtype=np.float32).reshape(2, 3).T,
    "scalar": np.array(7, np.int64),
    "empty": np.zeros((0, 3), np.float16),
    "special": np.array([np.nan, np.inf, -0.0]),
    "mask": np.array([True, False]),
    "bfloat": np.array([1.5, -2], ml_dtypes.bfloat16),
    "nibbles": np.array([-8, 7, 1], ml_dtypes.int4),
    "complex": np.array([1 + 2j], np.complex64),
    'é "<&>\n': np.array([["a", "ü\n"]], object),
    "sequence": [np.ones(2, np.uint8), np.zeros(1, np.uint8)],
    "maps": [{3: 0.25, 1: 0.75}],
    "optional": None,
}
GOLDEN = Golden(STRUCTURE, [StoredRun(VALUES, {"y": np.ones(3, np.float32)})], "dim N=3")


def identical(a, b):
    if isinstance(a, np.ndarray):
        same = a.tolist() == b.tolist() if a.dtype == object else a.tobytes() == b.tobytes()
        return (a.dtype, a.shape) == (b.dtype, b.shape) and same
    if isinstance(a, dict):
        return list(a) == list(b) and all(identical(a[key], b[key]) for key in a)
    if isinstance(a, list):
        return len(a) == len(b) and all(map(identical, a, b))
    return a == b


def same_cases(a, b):
    return identical([vars(case) for case in a.cases], [vars(case) for case in b.cases])


def files(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.fixture
def path(tmp_path):
    goldens.write(GOLDEN, tmp_path / "g" / "net.v2.json")
    return tmp_path / "g" / "net.v2.json"


def test_every_kind_of_value_survives(path):
    golden = goldens.read(path)
    assert (golden.structure, golden.feeds) == (STRUCTURE, "dim N=3")
    assert same_cases(golden, GOLDEN)


def test_format_1_still_opens():
    golden = goldens.read(Path(__file__).parent / "format1" / "values.json")
    assert golden.structure == STRUCTURE
    assert same_cases(golden, GOLDEN)


def test_writing_is_deterministic(path, tmp_path):
    goldens.write(goldens.read(path), tmp_path / "again" / path.name)
    assert files(path.parent) == files(tmp_path / "again")


def test_a_changed_figure_is_one_line_of_the_diff(path):
    before = path.read_text().splitlines()
    goldens.write(replace(GOLDEN, structure=replace(STRUCTURE, figures={"nodes": 2})), path)
    changed = [(a, b) for a, b in zip(before, path.read_text().splitlines(), strict=True) if a != b]
    assert changed == [('    "nodes": 1', '    "nodes": 2')]


def test_new_data_replaces_the_old_and_spares_neighbours(path):
    goldens.write(GOLDEN, path.with_name("net.json"))
    goldens.write(replace(GOLDEN, cases=[StoredRun({}, {"y": np.zeros(1)})]), path)
    assert len(files(path.parent)) == 4
    assert same_cases(goldens.read(path.with_name("net.json")), GOLDEN)


@pytest.mark.parametrize("failing", [".bin", ".json"])
def test_an_interrupted_write_leaves_the_previous_golden_whole(path, monkeypatch, failing):
    original = Path.replace

    def replace_or_stop(self, target):
        if target.suffix == failing:
            raise KeyboardInterrupt
        return original(self, target)

    monkeypatch.setattr(Path, "replace", replace_or_stop)
    with pytest.raises(KeyboardInterrupt):
        goldens.write(replace(GOLDEN, cases=[StoredRun({}, {"y": np.zeros(1)})]), path)
    assert same_cases(goldens.read(path), GOLDEN)


def test_a_windows_checkout_is_not_damage(path):
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert same_cases(goldens.read(path), GOLDEN)


def test_a_newer_format_asks_for_an_upgrade(path):
    path.write_text(json.dumps({"format": 2}))
    with pytest.raises(InputError, match=r"format 2.*Upgrade"):
        goldens.read(path)


def test_missing_data_is_named(path):
    next(path.parent.glob("*.bin")).unlink()
    with pytest.raises(InputError, match=r"net\.v2\.\w+\.bin.*--update"):
        goldens.read(path)


def test_any_damage_is_an_error_or_leaves_the_tensors_right(path):
    rng, originals, rejected = random.Random(7), files(path.parent), 0
    for _ in range(1500):
        name = rng.choice(sorted(originals))
        raw, at = bytearray(originals[name]), rng.randrange(len(originals[name]))
        match rng.randrange(4):
            case 0:
                raw[at] ^= 1 << rng.randrange(8)
            case 1:
                del raw[at:]
            case 2:
                del raw[at : at + rng.randint(1, 40)]
            case 3:
                raw[at:at] = rng.choice([b"[", b"{", b"null", b'"', b"-", b"9" * 30, b"\xff", b"<<<<<<< HEAD\n"])
        (path.parent / name).write_bytes(raw)
        try:
            assert same_cases(goldens.read(path), GOLDEN) and name.endswith(".json")
        except InputError:
            rejected += 1
        (path.parent / name).write_bytes(originals[name])
    assert rejected > 1400


@pytest.mark.parametrize("junk", [None, 3, -1, True, "x", [], [1], {}, {"a": None}])
def test_a_field_of_the_wrong_type_is_an_error_or_harmless(path, junk):
    document = json.loads(path.read_text())
    for key in document:
        path.write_text(json.dumps({**document, key: junk}))
        try:
            golden = goldens.read(path)
        except InputError:
            continue
        assert junk in (None, "x", {}, True) and same_cases(golden, GOLDEN)
