"""What a release offered still works, and what it stored still opens. Each numbered folder is one release's."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import onnxopt
from tests.examples import cli, run
from tests.releases import record
from tests.tensorrt_support import needs_rtx

RELEASES = sorted(path for path in Path(__file__).parent.iterdir() if path.name.isdigit())
# What follows one of these is a dimension's or an operator's name.
USERS_KEYS = re.compile(r"\.(sizes(\[\])?|operators|kernels|time_shares)\.")


@pytest.fixture(params=RELEASES, ids=lambda path: path.name, autouse=True)
def offered(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "release"))
    return json.loads(Path("offered.json").read_bytes())


def test_every_name_argument_and_field_is_still_there(offered):
    now = record.surface()["api"]
    for name, then in offered["api"].items():
        assert {*then["members"]} <= {*now[name]["members"]}, name
        assert [p for p in then["parameters"] if p not in now[name]["parameters"]] == [], name
        positional = [p for p in then["parameters"] if p[1] != "KEYWORD_ONLY"]
        assert now[name]["parameters"][: len(positional)] == positional, name
        added = [p for p in now[name]["parameters"] if p not in then["parameters"]]
        assert all(kind == "KEYWORD_ONLY" and not is_required for _, kind, is_required in added), name


def test_every_flag_choice_and_pass_is_still_there(offered):
    now = record.surface()["flags"]
    for command, flags in offered["flags"].items():
        assert [flag for flag, choices in flags.items() if not {*choices} <= {*now[command][flag]}] == []
    assert onnxopt.optimize("net.onnx", passes=offered["passes"]).verified
    assert onnxopt.optimize("net.onnx", skip=offered["passes"], verify=False).passes == ()


@pytest.mark.parametrize(
    "command", [pytest.param(c, marks=[needs_rtx] if c in ("build", "partition") else []) for c in record.COMMANDS]
)
def test_the_json_has_every_field_that_it_had(offered, command, tmp_path):
    arguments = (word.format(scratch=tmp_path) for word in record.COMMANDS[command].split())
    report = json.loads(cli(*arguments, "--json").stdout)
    on_this_machine = (".environment.", ".tuning.untuned.")  # these have a value only with TensorRT
    wanted = {path.partition(":")[0] if path.startswith(on_this_machine) else path for path in offered["json"][command]}
    assert report["schema"] == 1
    assert {path for path in wanted if not USERS_KEYS.search(path)} - record.json_paths(report) == set()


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
