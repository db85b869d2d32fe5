"""What a release documented still works, and what it stored still opens. Each numbered folder is one release's."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import onnxopt
from tests.examples import cli, run
from tests.releases import record
from tests.tensorrt_support import HAS_RTX, needs_rtx

RELEASES = sorted(path for path in Path(__file__).parent.iterdir() if path.name.isdigit())


@pytest.fixture(params=RELEASES, ids=lambda path: path.name, autouse=True)
def offered(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "release"))
    return json.loads(Path("offered.json").read_bytes())


def test_every_name_argument_and_field_is_still_there(offered):
    now = record.surface()
    assert {*offered["names"]} <= {*now["names"]}
    for name, fields in offered["fields"].items():
        assert {*fields} <= {*now["fields"][name]}, name
    for name, then in offered["parameters"].items():
        parameters = now["parameters"][name]
        positional = [each for each in then if not each.startswith("*")]
        assert {*then} <= {*parameters} and parameters[: len(positional)] == positional, name
        assert all(each.startswith("*") and each.endswith("=") for each in {*parameters} - {*then}), name


def test_every_flag_choice_and_pass_is_still_there(offered):
    now = record.surface()["flags"]
    for command, flags in offered["flags"].items():
        assert {*flags} - {*now[command]} == set(), command
    assert onnxopt.optimize("net.onnx", passes=offered["passes"]).verified
    assert onnxopt.optimize("net.onnx", skip=offered["passes"], verify=False).passes == ()


@pytest.mark.parametrize(
    "command", [pytest.param(c, marks=[needs_rtx] if c in ("build", "partition") else []) for c in record.COMMANDS]
)
def test_the_json_has_every_field_that_it_had(offered, command, tmp_path):
    arguments = (word.format(scratch=tmp_path) for word in record.COMMANDS[command].split())
    report = json.loads(cli(*arguments, "--json").stdout)
    on_this_machine = (".environment.", ".tuning.untuned.")  # these have a value only with TensorRT
    if not HAS_RTX:
        on_this_machine += (".gain.kernels_", ".gain.fused_attention_")  # its builder counts these
    wanted = {path.partition(":")[0] if path.startswith(on_this_machine) else path for path in offered["json"][command]}
    assert report["schema"] == 1
    found = record.json_paths(report)
    assert wanted - found - {path.partition(":")[0] for path in found} == set()


def test_its_configuration_and_goldens_pass_and_an_update_keeps_them():
    assert [(model.name, model.failures) for model in onnxopt.check().models] == [("net", []), ("sized", [])]
    before = {path: path.read_bytes() for path in (Path("onnxopt.toml"), *Path("goldens").glob("*.bin"))}
    assert onnxopt.check(update=True).passed and all(path.read_bytes() == content for path, content in before.items())


def test_its_choices_replay():
    result, x = onnxopt.optimize("net.onnx", choices="choices.json"), np.load("feed.npz")["x"]
    assert result.verified and result.target == "ort-cpu"
    np.testing.assert_allclose(run(result.model, x=x), run("tuned.onnx", x=x), atol=1e-6)


def test_its_partition_runs():
    _, chain = onnxopt.bench("chain", backends=["ort-cpu"], seconds=0).rows
    assert chain.agrees and list(chain.sizes.values()) == [2]
