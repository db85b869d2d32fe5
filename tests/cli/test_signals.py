"""A signal ends a command with one line, whenever it comes, and leaves nothing behind."""

import os
import signal
import subprocess
import sys

import pytest

from tests.examples import AFFINE, ENDLESS, write

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs signals")

AT_IMPORT = """
import runpy, signal, sys, weakref

def interrupt():
    signal.raise_signal(signal.{name})

def as_a_native_module():
    try:
        interrupt()
    except KeyboardInterrupt:
        raise ImportError("initialization failed") from None

def in_a_finalizer():
    weakref.finalize(Finder(), interrupt)

class Finder:
    def find_spec(self, name, path, target):
        if name == "{module}":
            {how}()

sys.meta_path.insert(0, Finder())
runpy.run_module("onnxopt", run_name="__main__")
"""


def start(folder, *arguments, ignored=()):
    """With a folder of its own for temporary files."""

    def set_signals():
        for number in (signal.SIGINT, signal.SIGHUP):  # a background job would inherit them as ignored
            signal.signal(number, signal.SIG_IGN if number in ignored else signal.SIG_DFL)

    (folder / "tmp").mkdir()
    settings = {"env": os.environ | {"TMPDIR": str(folder / "tmp")}, "preexec_fn": set_signals, "text": True}
    return subprocess.Popen([sys.executable, *arguments], cwd=folder, stderr=subprocess.PIPE, **settings)


def files_in(folder):
    return sorted(path.name for path in folder.rglob("*"))


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP"])
def test_a_signal_during_verification_leaves_nothing_behind(tmp_path, name):
    write(tmp_path / "m.onnx", ENDLESS)
    with start(tmp_path, "-m", "onnxopt", "optimize", "m.onnx", "-v") as process:
        assert "Running the original\n" in process.stderr
        process.send_signal(getattr(signal, name))
        assert process.stderr.read().endswith("Error: Interrupted.\n")
    assert process.returncode == 130 and files_in(tmp_path) == ["m.onnx", "tmp"]


def test_a_hangup_cleans_up_with_nowhere_to_say_so(tmp_path):
    write(tmp_path / "m.onnx", ENDLESS)
    with start(tmp_path, "-m", "onnxopt", "optimize", "m.onnx", "-v") as process:
        assert "Running the original\n" in process.stderr
        process.stderr.close()
        process.send_signal(signal.SIGHUP)
    assert process.returncode == 130 and files_in(tmp_path) == ["m.onnx", "tmp"]


@pytest.mark.parametrize(
    ("module", "how"),
    [("click", "interrupt"), ("numpy", "interrupt"), ("numpy", "as_a_native_module"), ("numpy", "in_a_finalizer")],
)
def test_ctrl_c_during_start_up_is_one_line(tmp_path, module, how):
    write(tmp_path / "m.onnx", ENDLESS)
    script = AT_IMPORT.format(name="SIGINT", module=module, how=how)
    with start(tmp_path, "-c", script, "optimize", "m.onnx", "-q") as process:
        assert process.stderr.read() == "Error: Interrupted.\n"
    assert process.returncode == 130


def test_nohup_keeps_a_command_running(tmp_path):
    write(tmp_path / "m.onnx", AFFINE)
    script = AT_IMPORT.format(name="SIGHUP", module="numpy", how="interrupt")
    with start(tmp_path, "-c", script, "optimize", "m.onnx", "-q", "--no-verify", ignored=[signal.SIGHUP]) as process:
        assert process.stderr.read() == ""
    assert process.returncode == 0
