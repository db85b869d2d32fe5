"""Several commands at once, and standard streams that take nothing."""

import os
import subprocess
import sys

import pytest

from onnxopt.commands.check import config
from tests.examples import MODELS, write

ONNXOPT = [sys.executable, "-m", "onnxopt"]
needs_full_disk = pytest.mark.skipif(not os.path.exists("/dev/full"), reason="it writes to /dev/full")


def run(*arguments, **streams):
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
    return subprocess.run([*ONNXOPT, *map(str, arguments)], cwd=MODELS.parent, text=True, **streams)


@needs_full_disk
@pytest.mark.parametrize(
    "arguments", ["--help", "inspect models/lstm_cell.onnx", "inspect models/lstm_cell.onnx --json"]
)
def test_a_full_disk_is_one_line(arguments):
    with open("/dev/full", "w") as full:
        result = run(*arguments.split(), stdout=full)
    remarks = result.stderr.removeprefix("Inferring shapes\n")  # a slow machine logs its progress
    assert (result.returncode, remarks) == (1, "Error: Cannot write to standard output: No space left on device.\n")


@needs_full_disk
def test_the_first_failure_is_the_one_reported_and_remarks_may_be_lost():
    with open("/dev/full", "w") as full:
        result = run("inspect", "none.onnx", "--json", stdout=full)
        assert result.returncode == 2 and result.stderr.count("\n") == 1
        assert run("inspect", "models/lstm_cell.onnx", "-v", stderr=full).returncode == 0


@pytest.mark.skipif(os.name != "posix", reason="Windows reports a closed pipe as an invalid argument")
def test_a_closed_pipe_is_silent(tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as closed:
        result = run("optimize", write(tmp_path / "m.onnx"), "--no-verify", "--json", "-q", stdout=closed)
    assert (result.returncode, result.stderr) == (1, "") and (tmp_path / "m.opt.onnx").exists()


def test_updates_at_once_lose_no_entry(tmp_path):
    (file := tmp_path / "onnxopt.toml").write_text("[defaults]\ntensorrt = false\n")
    updates = [
        subprocess.Popen(
            [*ONNXOPT, "check", "-q", "--update", write(tmp_path / f"{name}.onnx"), "--config", file], cwd=MODELS.parent
        )
        for name in "abcd"
    ]
    assert [update.wait() for update in updates] == [0] * 4
    assert [entry.name for entry in config.load(file).entries] == list("abcd")
    assert sorted(path.suffix for path in tmp_path.iterdir()) == ["", *[".onnx"] * 4, ".toml"]
