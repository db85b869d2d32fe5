import errno
import os
import random
import shutil
import signal
import stat
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from onnxopt.errors import InputError
from onnxopt.graph import Tensor, from_proto, load, save, to_proto
from onnxopt.pipeline import Plan, run
from tests.support import parse

TEXT = """g (float[1,80] x) => (float[1,80] y) <float[80,80] a = ?, float[80,80] b = ?> {
    h = MatMul(x, a) y = MatMul(h, b) }"""


def weights(path):
    return [numpy_helper.to_array(tensor) for tensor in onnx.load(path).graph.initializer]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def negated(path):
    model = load(path)
    for value in model.graph.initializers:
        value.const = Tensor.derived(value.const.shape, np.negative, value.const)
    return model


@pytest.fixture(params=[False, True], ids=["embedded", "external"])
def stored(request, tmp_path):
    save(from_proto(parse(TEXT)), tmp_path / "m.onnx", external_data=request.param)
    return tmp_path / "m.onnx"


@pytest.fixture
def external(tmp_path):
    (tmp_path / "in").mkdir()
    onnx.save(parse(TEXT), tmp_path / "in/m.onnx", save_as_external_data=True, location="weights.bin")
    return tmp_path / "in/m.onnx"


def test_weights_stay_on_disk(stored):
    assert all(value.const.extent for value in load(stored).graph.initializers)


def test_external_data_stays_external(external, tmp_path):
    save(load(external), tmp_path / "out.onnx")
    assert (tmp_path / "out.onnx").stat().st_size < 1000
    np.testing.assert_array_equal(weights(tmp_path / "out.onnx"), weights(external))


def test_what_exceeds_the_protobuf_limit_goes_to_a_data_file(tmp_path):
    save(from_proto(parse(TEXT)), tmp_path / "m.onnx", max_bytes=30_000)
    assert sorted(contents(tmp_path)) == ["m.onnx", "m.onnx.data"]


def test_saving_in_place_keeps_a_copy_whole(stored):
    before, backup = weights(stored), shutil.copy(stored, stored.with_name("backup.onnx"))
    for sign in (-1, 1):
        model = negated(stored)
        assert save(model, stored) == model.data_files
        np.testing.assert_array_equal(weights(stored), sign * np.array(before))
        np.testing.assert_array_equal(weights(backup), before)


def test_overwriting_another_model_keeps_its_data_file(external, tmp_path):
    save(load(external), output := tmp_path / "out.onnx")
    backup = shutil.copy(output, tmp_path / "backup.onnx")
    assert save(negated(external), output) == [tmp_path / "out.onnx.data"]
    np.testing.assert_array_equal(weights(backup), weights(external))


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")
@pytest.mark.parametrize("name", ["m.onnx", "other.onnx"])
def test_private_weights_stay_private(external, name):
    external.with_name("weights.bin").chmod(0o600)
    save(negated(external), external.with_name(name))
    assert stat.S_IMODE(external.with_name(f"{name}.data").stat().st_mode) == 0o600


def test_every_file_is_on_the_disk_before_it_gets_its_name(external, monkeypatch):
    events, replace = [], Path.replace
    monkeypatch.setattr(os, "fsync", lambda descriptor: events.append("flush"))
    monkeypatch.setattr(Path, "replace", lambda old, new: (events.append(new.name), replace(old, new)))
    save(negated(external), external)
    assert events == ["flush", "m.onnx.data", "flush", "m.onnx"]


@pytest.mark.skipif(sys.platform != "linux", reason="it lists the open files")
def test_no_file_is_open_while_it_is_checked_or_after_it_is_read(stored):
    def open_files(_=None):
        found.extend(link for link in Path("/proc/self/fd").iterdir() if link.resolve().parent == stored.parent)

    found, model = [], negated(stored)
    save(model, stored, check=open_files)
    open_files()
    assert found == []


def test_weights_are_not_read_from_a_file_that_was_replaced(stored):
    model = load(stored)
    for file in stored.parent.iterdir():
        file.write_bytes(bytes(file.stat().st_size + 1))
    with pytest.raises(InputError, match="changed while it was in use"):
        to_proto(model)


def test_the_output_may_not_be_the_data_file(external):
    with pytest.raises(InputError, match="holds the input's weights"):
        save(load(external), external.with_name("weights.bin"))


@pytest.mark.parametrize(
    ("fault", "raised"), [(KeyboardInterrupt(), KeyboardInterrupt), (OSError(errno.ENOSPC, "No space"), InputError)]
)
def test_a_save_that_fails_midway_changes_nothing(stored, fault, raised):
    def fail(_):
        raise fault

    before, model = contents(stored.parent), negated(stored)
    last = list(model.graph.initializers)[-1]
    last.const = Tensor.derived(last.const.shape, fail, last.const)
    with pytest.raises(raised):
        save(model, stored)
    assert contents(stored.parent) == before


@pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="needs SIGKILL")
def test_a_kill_just_before_the_model_is_replaced_leaves_the_old_one(stored):
    script = """
import os, pathlib, signal, sys
import numpy as np
from onnxopt.graph import Tensor, load, save
replace = pathlib.Path.replace
pathlib.Path.replace = lambda a, b: os.kill(os.getpid(), signal.SIGKILL) if b.suffix == ".onnx" else replace(a, b)
model = load(sys.argv[1])
for value in model.graph.initializers:
    value.const = Tensor.derived(value.const.shape, np.negative, value.const)
save(model, sys.argv[1])
"""
    before = weights(stored)
    assert subprocess.run([sys.executable, "-c", script, stored]).returncode == -signal.SIGKILL
    np.testing.assert_array_equal(weights(stored), before)


@pytest.mark.parametrize("name", ["missing/out.onnx", "."])
def test_unwritable_output(tmp_path, name):
    with pytest.raises(InputError, match="Cannot write"):
        save(from_proto(parse(TEXT)), tmp_path / name, external_data=True)
    assert not contents(tmp_path)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "does not exist"),
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n", "Git LFS pointer"),
        (b"PK\x03\x04" + bytes(60), "PyTorch checkpoint"),
        (b"\x80\x02\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19.", "PyTorch checkpoint"),
        (b"<!DOCTYPE html><html></html>", "web page"),
        (parse(TEXT).SerializeToString()[:999], "truncated"),
        (parse("g (float x) => (float y) { y = Add(x, t) t = Neg(y) }").SerializeToString(), "cycle"),
        (parse("g (float x) => (float y) { y = Neg(t) }").SerializeToString(), "nothing defines 't'"),
        (parse("g (float x) => (float y) { y = Neg(x) y = Abs(x) }").SerializeToString(), "defined twice"),
    ],
    ids=lambda item: item if isinstance(item, str) else "",
)
def test_bad_file(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "m.onnx").write_bytes(content)
    with pytest.raises(InputError, match=cause):
        load(tmp_path / "m.onnx")


def test_missing_or_short_data_file(external):
    data = external.with_name("weights.bin")
    data.write_bytes(data.read_bytes()[:-1])
    with pytest.raises(InputError, match="too short"):
        load(external)
    data.unlink()
    with pytest.raises(InputError, match="is missing"):
        load(external)


@pytest.mark.parametrize(
    "way",
    ["relative", "absolute", pytest.param("link", marks=pytest.mark.skipif(os.name != "posix", reason="needs links"))],
)
def test_data_outside_the_folder(external, tmp_path, way):
    outside = external.with_name("weights.bin").rename(tmp_path / "weights.bin")
    if way == "link":
        external.with_name("weights.bin").symlink_to(outside)
    else:
        model = onnx.load(external, load_external_data=False)
        model.graph.initializer[0].external_data[0].value = "../weights.bin" if way == "relative" else str(outside)
        external.write_bytes(model.SerializeToString())
    with pytest.raises(InputError, match="outside the model's folder"):
        load(external)


SMALL = """g (float[N,2,4,4] x, bool c) => (float[?,?] y, float[?,?,?,?] z)
  <float[2,2,1,1] w = ?, float[2] b = ?, int64[1] m = {-1}, int64[1] o = {0}, int64[1] t = {2}> {
    v = Conv<pads=[0,0,0,0], strides=[1,1]>(x, w, b) p = Transpose<perm=[0,2,3,1]>(v) k = Constant<value=float{2}>()
    e = Sqrt(k) q = Mul(p, e) s = Shape<end=1>(q) n = Concat<axis=0>(s, m) f = Reshape(q, n) d = Cast<to=1>(f)
    y = If(c) <then_branch = a () => (float[?,?] u) { u = Slice(d, o, t) },
               else_branch = b () => (float[?,?] r) { r = Softmax<axis=1>(d) }>
    i, j = Split<axis=1, num_outputs=2>(p) z = MaxPool<kernel_shape=[2,2]>(j) }"""


def damaged(count):
    whole, rng = parse(SMALL).SerializeToString(), random.Random(0)
    yield from (whole[:length] for length in range(1, len(whole), 7))
    for _ in range(count):
        data = bytearray(whole)
        for _ in range(rng.choice((1, 1, 2))):
            data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
        yield bytes(data)


def test_truncated_and_bit_flipped_models_give_an_error_or_a_model(tmp_path):
    survivors = 0
    for data in damaged(1500):
        (tmp_path / "m.onnx").write_bytes(data)
        try:
            model = load(tmp_path / "m.onnx")
            run(model, Plan(), lambda _: None)
            save(model, tmp_path / "out.onnx")
        except InputError:
            continue
        survivors += 1
        to_proto(load(tmp_path / "out.onnx"))
    assert survivors > 100
