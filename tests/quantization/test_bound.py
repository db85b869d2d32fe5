"""The bound, the feeds, and what the commands say of both."""

import json

import numpy as np
import onnx
import pytest

import onnxopt
from onnxopt.errors import InputError
from onnxopt.precision.quantization import steps
from onnxopt.precision.quantization.deadline import OutOfTime
from onnxopt.precision.search import search
from tests.examples import cli
from tests.passes.programs import program
from tests.quantization.models import MLP, named, noise, normal, quantized, samples
from tests.support import ops, parse

FEEDS = samples(32, 256)
LOUD_AND_QUIET = "x[N,256]: Add(MatMul(x, U[256,256]), MatMul(Mul(Sin(x), 0.02), V[256,256]))"
OPTIMIZE = "optimize", "m.onnx", "--target", "ort-cpu", "--precision", "int8", "--processor", "avx2", "--no-verify"
CONFIG = '[[model]]\npath = "m.onnx"\ntarget = "ort-cpu"\nprecision = "int8"\ninputs = "samples"\ntensorrt = false\n'


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(named(program(MLP)), "m.onnx")
    (tmp_path / "samples").mkdir()
    for index in range(12):
        np.savez(f"samples/{index}.npz", x=normal(20 + index, 256, seed=index))
    for stray in ".DS_Store", "._0.npz", "notes.txt":
        (tmp_path / "samples" / stray).write_text("no feed")
    return tmp_path


@pytest.mark.parametrize("bound", [{"bounds": {"cosine": 0.99999}}, {"max_error": 2e-3}], ids=str)
def test_the_site_that_causes_the_error_stays_wide(bound):
    result = quantized(LOUD_AND_QUIET, FEEDS, **bound)
    assert [(kept.node, kept.reason) for kept in result.quantization.wide] == [
        ("MatMul0", "the error would be too large otherwise")
    ]
    assert 0 < noise(LOUD_AND_QUIET, result, samples(32, 256, count=2, first=50)) < 1e-3


def test_the_report_names_the_bounds_that_hold_the_speed_back():
    assert "would miss" not in cli(*OPTIMIZE, "--inputs", "samples", "-v").stdout
    tight = *OPTIMIZE, "--inputs", "samples", "--bound", "cosine=0.99999"
    missed = json.loads(cli(*tight, "--json").stdout)["quantization"]["missed_by_fastest"]
    mean, channel = missed
    assert mean.endswith("is under 0.99999") and "in channel" in channel and channel.endswith("is under 0.99995")
    printed = cli(*tight, "-v").stdout
    assert all(miss in printed for miss in missed)


def test_a_bound_that_nothing_meets_gives_fp32():
    result = quantized(MLP, FEEDS, max_error=1e-6)
    (warning,) = result.warnings
    assert warning.startswith("Nothing is in int8, because nothing that would gain stays inside the bound.")
    assert (
        result.model == onnxopt.optimize(named(program(MLP)), target="ort-cpu", processor="avx512", inputs=FEEDS).model
    )


def test_a_budget_that_ends_before_any_trial_gives_fp32():
    result = quantized(MLP, FEEDS, budget=0)
    assert result.quantization.abandoned.startswith("the --budget ran out")
    assert noise(MLP, result, FEEDS[:1]) < 1e-5


@pytest.mark.parametrize("has_result", [False, True])
@pytest.mark.parametrize("stop", [KeyboardInterrupt, OutOfTime])
def test_a_search_that_is_stopped_keeps_what_has_passed(stop, has_result, monkeypatch):
    def stopped_search(choice):
        if has_result:
            search(choice)
        raise stop

    monkeypatch.setattr(steps, "search", stopped_search)
    if stop is KeyboardInterrupt and not has_result:
        with pytest.raises(KeyboardInterrupt):
            quantized(LOUD_AND_QUIET, FEEDS, max_error=2e-3)
        return
    result = quantized(LOUD_AND_QUIET, FEEDS, max_error=2e-3)
    assert sum(result.quantization.forms.values()) == has_result
    assert ("a whole search may find" if has_result else "the --budget ran out") in result.warnings[0]
    assert noise(LOUD_AND_QUIET, result, samples(32, 256, count=2, first=50)) < 1e-3


def test_the_error_is_that_of_the_feeds_held_back():
    """Each fourth feed is held back, and here those alone have 5 rows."""
    feeds = [{"x": normal(5 if index % 4 == 3 else 32, 256, seed=index)} for index in range(16)]
    found = quantized(MLP, feeds).quantization
    assert (found.calibration_feeds, found.held_back_feeds, found.outputs[0].rows) == (12, 4, 20)


def test_few_feeds_and_copies_are_warned_of():
    copies, few = quantized(MLP, FEEDS[:3] * 5).warnings
    assert copies.startswith("12 of the samples repeat")
    assert few.startswith("3 samples are too few")


@pytest.mark.parametrize("accepted", [range(1, 8), [3, 7], [0, 1, 2]], ids=["most", "held back", "calibration"])
def test_samples_that_the_model_refuses_are_left_out(accepted):
    model = parse("""g (float[N,256] x) => (float[32,256] y) <float[256,256] w = ?, int64[2] shape = {32, 256}>
        { rows = Reshape(x, shape)  y = MatMul(rows, w) }""")
    feeds = [{"x": normal(32 if index in accepted else 31, 256, seed=index)} for index in range(8)]
    result = quantized(model, feeds)
    assert sum("Left out" in warning for warning in result.warnings) == 8 - len(accepted)
    assert 0 < noise(model, result, FEEDS[:1]) < 0.04


def test_named_nodes_stay_in_fp32():
    result = quantized(MLP, FEEDS, keep=["*Mul1"])
    assert [kept.node for kept in result.quantization.wide] == ["MatMul1"]
    assert ops(result.model)["DynamicQuantizeMatMul"] == 1


def test_the_same_feeds_give_the_same_bytes():
    assert quantized(MLP, FEEDS).model == quantized(MLP, FEEDS).model


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"inputs": None}, r"needs real inputs.*numpy\.savez"),
        ({"inputs": "nothing/*.npz"}, "does not exist"),
        ({"target": "portable"}, "or the target (tensorrt or ort-cpu|ort-cpu or tensorrt)"),
        ({"precision": "fp8"}, "or the target tensorrt"),
        ({"bounds": {"cosin": 0.9}}, "cosine"),
        ({"bounds": {"cosine": 99}}, "from 0 to 1"),
        ({"kinds": {"*": "logits"}}, "no kind"),
        ({"kinds": {"*": "ignore"}}, "No output can be measured"),
        ({"keep": ["MatMul7"]}, "no node"),
        ({"convert_io": True}, "Leave out --convert-io"),
    ],
    ids=str,
)
def test_bad_requests(options, message):
    with pytest.raises(InputError, match=message):
        quantized(MLP, **{"inputs": FEEDS} | options)


def test_a_damaged_feed_is_named_and_nothing_is_saved(folder):
    (folder / "samples/9.npz").write_bytes(b"PK broken")
    result = cli(*OPTIMIZE, "--inputs", "samples")
    assert (result.exit_code, "9.npz" in result.output) == (2, True)
    assert not (folder / "m.opt.onnx").exists()


@pytest.mark.parametrize("inputs", ["samples", "samples/", "samples/*.npz", "**/[0-9]*.npz"])
def test_a_folder_or_a_glob_of_any_sizes(inputs):
    found = json.loads(cli(*OPTIMIZE, "--inputs", inputs, "--json").stdout)["quantization"]
    assert (found["calibration_feeds"], found["held_back_feeds"], found["forms"]) == (9, 3, {"int8": 2})


def test_the_summary_and_the_page(folder):
    text = cli(*OPTIMIZE, "--inputs", "samples", "--keep", "MatMul0", "--report", "page.html", "-v").output
    for said in text, (folder / "page.html").read_text(encoding="utf-8"):
        for part in "1 in int8", "of the input", "com.microsoft", "3 samples held out", "Centred cosine", "MatMul0":
            assert part in said


def test_compare_judges_by_the_bounds():
    cli(*OPTIMIZE, "--inputs", "samples")
    compare = "compare", "m.onnx", "m.opt.onnx", "--inputs", "samples"
    assert "Centred cosine" in cli(*compare, "-v").output
    assert cli(*compare, "--bound", "cosine=0.99").exit_code == 0
    strict = cli(*compare, "--bound", "cosine=0.999999")
    assert (strict.exit_code, "is under 0.999999" in strict.output) == (1, True)
    (measure,) = onnxopt.compare("m.onnx", "m.opt.onnx", inputs="samples", kinds={"*": "scores"}).measures
    assert measure.rows == sum(range(20, 32))
    assert 0.95 < measure.overlap < 1


def test_check_guards_a_quantized_model(folder):
    def failures(more="", **options):
        (folder / "onnxopt.toml").write_text(CONFIG + more)
        (model,) = onnxopt.check(**options).models
        return {failure.kind for failure in model.failures}

    assert not failures(update=True)
    assert not failures("budget.latency-ratio = 100")
    assert "Centred cosine" in cli("check").output
    assert failures("budget.latency-ratio = 0.001") == {"budget"}
    assert failures('keep = "MatMul0"') == {"figure"}
    assert "quality" in failures("bound.cosine = 0.99999999")
    onnx.save(named(program(MLP.replace("Relu(", "LeakyRelu("))), "m.onnx")
    assert failures() == {"output"}
