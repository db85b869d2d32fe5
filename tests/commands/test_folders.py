import functools
import json
import os
import sys
import threading
import time
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import onnxopt
from onnxopt.commands.folders.results import ModelResult, Timed, overall_speedup
from onnxopt.optimizer import selection
from onnxopt.precision.quantization import steps
from onnxopt.runtime import turns
from tests.examples import cli, parse, run
from tests.quantization.models import normal

LAYER = "g (float[n, 256] {0}) => (float[n, 256] y) {{ t = Transpose ({0}) u = Transpose (t) y = MatMul (u, w) }}"
INT8 = {"target": "ort-cpu", "precision": "int8", "processor": "avx512"}


def save(path, seed, name="x", **settings):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    onnx.save(parse(LAYER.format(name), w=normal(256, 256, seed=seed)), str(path), **settings)


def operators(path):
    return {node.op_type for node in onnx.load(path).graph.node}


def files(folder):
    return {
        file.relative_to(folder).as_posix(): file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()
    }


@pytest.fixture(autouse=True)
def application(tmp_path, monkeypatch):
    """Two models of one interface that it runs on different sizes, and one that it never runs."""
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(("encoder.onnx", "onnx/decoder.onnx", "unused.onnx")):
        save(f"models/{name}", seed)
    Path("models/tokenizer.json").write_text("{}")


@pytest.fixture
def samples():
    with onnxopt.record("samples"):
        for name, rows, calls in (("encoder.onnx", 8, 12), ("onnx/decoder.onnx", 1, 30)):
            session = onnxruntime.InferenceSession(f"models/{name}", providers=["CPUExecutionProvider"])
            for seed in range(calls):
                session.run(None, {"x": normal(rows, 256, seed=seed)})
    return "samples"


def test_each_model_is_quantized_on_its_own_samples_and_the_rest_is_carried_over(samples):
    result = onnxopt.optimize("models", "out/fast", inputs=samples, recover=False, **INT8)
    assert files("out/fast").keys() == files("models").keys() and os.listdir("out") == ["fast"]
    encoder, decoder, unused = result.models
    assert [(model.name, model.calls) for model in result.models] == [
        ("encoder.onnx", 12), ("onnx/decoder.onnx", 30), ("unused.onnx", 0),
    ]  # fmt: skip
    assert encoder.result.verification.sizes[0] == {"n": 8} and decoder.result.verification.sizes[0] == {"n": 1}
    assert "MatMul" not in operators("out/fast/encoder.onnx") | operators("out/fast/onnx/decoder.onnx")
    assert files("out/fast")["unused.onnx"] == files("models")["unused.onnx"]
    assert unused.problem == "It has no samples."
    assert decoder.result.model == onnx.load("out/fast/onnx/decoder.onnx") and not result.strict_failures
    assert result.bytes_after < 0.6 * result.bytes_before


def test_the_summary_has_a_row_for_each_model_and_the_applications_gain(samples):
    done = cli("optimize", "models", "--inputs", samples, "--report", "page.html", "--strict")
    assert done.exit_code == 0 and len(done.stdout.splitlines()) < 12 and Path("models.opt/tokenizer.json").exists()
    assert all(name in done.stdout for name in ("encoder.onnx", "onnx/decoder.onnx", "weighted by the recorded calls"))
    assert "onnx/decoder.onnx" in Path("page.html").read_text()


def test_the_summary_names_the_tensorrt_that_the_models_are_for():
    done = cli("optimize", "models", "--target", "tensorrt", "--tensorrt", "10.3", "--no-verify")
    assert done.stdout.count("Rewritten for TensorRT 10.3") == 1


def test_the_inputs_that_compare_saves_are_private(samples):
    save("fast.onnx", 9)
    assert cli("compare", "models/encoder.onnx", "fast.onnx", "--inputs", samples, "--save", "saved").exit_code == 1
    (inputs,) = Path("saved").glob("*.npz")
    assert os.name != "posix" or inputs.stat().st_mode & 0o777 == 0o600


def test_the_applications_gain_is_weighted_by_time():
    def speedup(*models):
        results = [ModelResult(name="m", result=timed, calls=calls, recorded_seconds=1) for calls, timed in models]
        return overall_speedup(results, lambda timed: timed)

    assert speedup((3, Timed(3, 3)), (1, Timed(1, 1)), (0, Timed())) == 2.5
    assert speedup((3, Timed(3, 3)), (1, Timed(None, 1))) == 1.5  # by the recorded times
    assert speedup((3, Timed(3, 3)), (1, Timed(1, None))) is None


@pytest.mark.parametrize("folder", ["models", "fast"])
def test_variants_beside_a_model_get_neither_its_samples_nor_its_calls(samples, folder):
    save("models/onnx/decoder_fp16.onnx", 7)
    save("models/other/encoder.onnx", 8)
    onnxopt.optimize("models", "fast", verify=False)
    used = {model.name: model.calls for model in onnxopt.inspect_folder(folder, inputs=samples).models if model.calls}
    assert used == {"encoder.onnx": 12, "onnx/decoder.onnx": 30}


def test_a_model_whose_calls_were_only_counted_has_no_samples(samples):
    for file in Path(samples).glob("encoder*/*/*.sample"):
        file.unlink()
    encoder = onnxopt.optimize("models", "fast", inputs="sample*", precision="fp16", verify=False).models[0]
    assert (encoder.calls, encoder.problem) == (12, "It has no samples.") and not encoder.result


def test_jobs_give_the_same_files(samples):
    onnxopt.optimize("models", "one", inputs=samples, **INT8)
    assert onnxopt.optimize("models", "two", inputs=samples, jobs=2, **INT8).models[0].result.quantization.forms
    assert files("one") == files("two")


def test_no_member_of_a_team_works_while_another_times(tmp_path):
    working, overlaps = set(), []

    def member(number):
        with turns.working(turns.Seat(tmp_path, number, 2)):
            for _ in range(3):
                working.add(number)
                time.sleep(0.02 * number)
                working.remove(number)
                turns.pause_point()
                with turns.alone():
                    overlaps.append(set(working))

    threads = [threading.Thread(target=member, args=(number,)) for number in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert overlaps == [set()] * 6


def test_plain_samples_go_to_the_models_that_they_fit_or_by_subfolder():
    save("models/unused.onnx", 0, name="other")
    for folder, name, rows in (("mixed", "x", 3), ("mixed", "other", 5), ("sorted/decoder", "x", 7)):
        Path(folder).mkdir(parents=True, exist_ok=True)
        np.savez(f"{folder}/{name}.npz", **{name: normal(rows, 256)})
    mixed = onnxopt.inspect_folder("models", inputs="mixed")
    assert [model.result.sizes["n"] for model in mixed.models] == [3, 3, 5]
    by_folder = onnxopt.inspect_folder("models", inputs="sorted")
    assert [model.result.sizes["n"] == 7 for model in by_folder.models] == [False, True, False]


def test_an_option_goes_to_the_models_that_have_its_name():
    save("models/unused.onnx", 0, name="other")
    result = onnxopt.optimize("models", "fast", shapes={"other": (5, 256)}, verify=False)
    assert not result.warnings and all(model.result for model in result.models)
    with pytest.raises(onnxopt.InputError, match="Did you mean 'other'"):
        onnxopt.optimize("models", "fast", shapes={"othr": (5, 256)})


def test_a_damaged_model_is_copied_and_fails_strict():
    Path("models/unused.onnx").write_bytes(b"version https://git-lfs.github.com/spec/v1")
    done = cli("optimize", "models", "-o", "fast", "--no-verify", "--strict")
    assert done.exit_code == 1 and "copied unchanged" in done.stdout and "git lfs pull" in done.stderr
    assert files("fast")["unused.onnx"] == files("models")["unused.onnx"] and operators("fast/encoder.onnx") == {
        "MatMul"
    }


def test_a_download_caches_links_are_read_and_never_written_through():
    save("blobs/model.onnx", 0, save_as_external_data=True, location="model.onnx_data")
    Path("blobs/config.json").write_text("{}")
    before = files("blobs")
    for folder in ("snapshot", "fast"):
        Path(folder).mkdir()
        for name in before:
            Path(folder, name).symlink_to(Path("..", "blobs", name))
    for _ in range(2):
        onnxopt.optimize("snapshot", "fast", verify=False)
        assert files("blobs") == before and files("fast").keys() == before.keys()
    assert not any(file.is_symlink() for file in Path("fast").iterdir())
    x = normal(2, 256)
    np.testing.assert_allclose(run(Path("fast/model.onnx"), x=x), run(Path("blobs/model.onnx"), x=x), atol=1e-4)


def test_an_interrupted_run_leaves_the_earlier_output_whole():
    onnxopt.optimize("models", "fast", verify=False, passes=["dce"])
    Path("fast/notes.txt").write_text("mine")
    before = files("fast")

    def interrupt(message):
        if "unused.onnx" in message:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        onnxopt.optimize("models", "fast", verify=False, progress=interrupt)
    assert files("fast") == before
    onnxopt.optimize("models", "fast", verify=False)
    assert files("fast").keys() == before.keys() and files("fast")["encoder.onnx"] != before["encoder.onnx"]


@pytest.mark.parametrize(
    ("module", "step", "options"),
    [(steps, "search", INT8), (selection, "_challenger", {"target": "ort-cpu", "tune": True})],
)
def test_ctrl_c_in_one_models_search_ends_the_whole_run(samples, module, step, options, monkeypatch):
    usual = getattr(module, step)

    def interrupted(*arguments):
        usual(*arguments)
        raise KeyboardInterrupt

    monkeypatch.setattr(module, step, interrupted)
    with pytest.raises(KeyboardInterrupt):
        onnxopt.optimize(["models/encoder.onnx"], "fast", inputs=samples, **options)
    assert sorted(os.listdir()) == ["models", "samples"]


def test_samples_that_a_pattern_names_and_an_editors_lock_are_not_copied():
    np.savez("models/patient.npz", x=normal(2, 256))
    Path("models/.#tokenizer.json").symlink_to("nowhere")
    onnxopt.optimize("models", "fast", inputs="models/*.npz", verify=False)
    assert sorted(files("fast")) == ["encoder.onnx", "onnx/decoder.onnx", "tokenizer.json", "unused.onnx"]


def test_models_that_are_copied_unchanged_still_share_their_data(samples):
    text = "g (float[n, 256] z) => (float[n, 256] y) { t = MatMul (z, w) y = my.Unknown (t) }"
    onnx.save(parse(text, w=normal(256, 256)), "models/a.onnx", save_as_external_data=True, location="weights")
    Path("models/b.onnx").write_bytes(Path("models/a.onnx").read_bytes())
    onnxopt.optimize("models", "fast", inputs=samples)
    assert files("fast").keys() == files("models").keys() and files("fast")["b.onnx"] == files("models")["b.onnx"]


def test_weights_in_numbered_parts_become_one_file_with_a_warning():
    text = "g (float[n, 256] x) => (float[n, 256] y) { t = MatMul (x, v) u = Tanh (t) y = MatMul (u, w) }"
    model = parse(text, v=normal(256, 256), w=normal(256, 256, seed=1))
    for tensor, name in zip(model.graph.initializer, ("parts.onnx_data", "parts.onnx_data_1"), strict=True):
        onnx.external_data_helper.set_external_data(tensor, name)
    onnx.save(model, "models/parts.onnx")
    (warning,) = onnxopt.optimize("models", "fast", verify=False).warnings
    assert "use_external_data_format" in warning and Path("fast/parts.onnx_data").stat().st_size == 2 * 4 * 256 * 256


def test_compare_leaves_out_a_second_folder_within_the_first():
    onnxopt.optimize("models/onnx", "models/onnx/fast", verify=False)
    assert cli("compare", "models/onnx", "models/onnx/fast").exit_code == 0


def test_samples_and_the_output_within_the_folder_are_not_copied(samples):
    os.rename(samples, "models/samples")
    for _ in range(2):
        onnxopt.optimize("models", "models/fast", verify=False)
    assert sorted(files("models/fast")) == ["encoder.onnx", "onnx/decoder.onnx", "tokenizer.json", "unused.onnx"]


def test_several_files_and_one_file_go_into_a_folder():
    assert cli("optimize", "models/encoder.onnx", "models/onnx/decoder.onnx", "-o", "two", "--no-verify").exit_code == 0
    assert cli("optimize", "models/encoder.onnx", "-o", "one/", "--no-verify").exit_code == 0
    assert sorted(files("two")) == ["encoder.onnx", "onnx/decoder.onnx"] and list(files("one")) == ["encoder.onnx"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("models -o models", "would replace the input"),
        ("models/encoder.onnx -o models", "would replace the input"),
        ("models -o models/tokenizer.json", "it is not a folder"),
        ("models -o models/tokenizer.json/fast", "Cannot write"),
        ("models/encoder.onnx models/unused.onnx", "need an output folder"),
        ("models models/unused.onnx -o fast", "one folder, or several files"),
        ("missing.onnx -o fast/", "does not exist"),
        ("empty", "holds no .onnx file"),
        ("models --precision int8", "onnxopt record"),
        ("models --skip nothing", "no pass named"),
        ("models --inputs other.npz", "None of the samples"),
        ("models --inputs missing", "does not exist"),
        ("models --bound metric=0.9", "needs a --metric"),
    ],
)
def test_bad_usage_writes_nothing(arguments, message):
    Path("empty").mkdir()
    np.savez("other.npz", z=normal(2))
    before = sorted(Path().rglob("*"))
    done = cli("optimize", *arguments.split())
    assert done.exit_code == 2 and message in done.stderr and sorted(Path().rglob("*")) == before


def test_compare_and_bench_pair_the_models_by_name(samples):
    onnxopt.optimize("models", "fast", verify=False)
    assert cli("compare", "models", "fast", "--inputs", samples).exit_code == 0
    timed = cli("bench", "models", "fast", "--inputs", samples, "--seconds", 0, "--backend", "ort-cpu", "--json")
    found = json.loads(timed.stdout)
    assert found["speedup"] > 0 and [bool(model["result"]) for model in found["models"]] == [True, True, False]
    save("fast/encoder.onnx", 9)
    os.remove("fast/unused.onnx")
    done = cli("compare", "models", "fast", "--inputs", samples)
    assert done.exit_code == 1 and "differ in 2 of 3 models" in done.stdout and "no model of this name" in done.stdout


def test_inspect_shows_a_row_for_each_model(samples):
    lines = cli("inspect", "models", "--inputs", samples).stdout.splitlines()
    assert [line.split()[:3] for line in lines if "decoder" in line] == [["onnx/decoder.onnx", "30", "3"]]


def test_check_guards_each_model_of_a_folder(samples):
    done = cli("check", "--update", "models", "--inputs", samples, "--jobs", 2)
    assert done.exit_code == 0 and done.stdout.count("holds recorded inputs") == 2
    if os.name == "posix":
        assert {file.stat().st_mode & 0o777 for file in Path("goldens/models").glob("encoder.*")} == {0o600}
    save("models/onnx/decoder.onnx", 9)
    result = onnxopt.check("models/onnx")
    assert [(model.name, model.passed) for model in result.models] == [("models/onnx/decoder", False)]


def test_build_makes_an_engine_for_each_model_that_ran(samples):
    pytest.importorskip("tensorrt_rtx")
    result = onnxopt.build_folder("models", "engines", inputs=samples)
    assert sorted(files("engines")) == ["encoder.engine", "onnx/decoder.engine"]
    assert result.models[0].result.engine == Path("engines/encoder.engine")
    assert tuple(result.models[0].result.shapes["x"]) == ((8, 256),) * 3


def test_an_engine_accepts_every_recorded_call_and_not_only_the_samples():
    pytest.importorskip("tensorrt_rtx")
    with onnxopt.record("samples"):
        session = onnxruntime.InferenceSession("models/encoder.onnx", providers=["CPUExecutionProvider"])
        for rows in range(1, 400):
            session.run(None, {"x": np.ones((rows, 256), np.float32)})
    for file in sorted(Path("samples").rglob("*.sample"))[1:]:
        file.unlink()
    span = onnxopt.build("models/encoder.onnx", inputs="samples").shapes["x"]
    assert (span.min, span.max) == ((1, 256), (399, 256))


EVALUATE = """
import numpy as np, onnx, onnxruntime
x = np.random.default_rng(0).standard_normal((64, 256), np.float32)
y = onnxruntime.InferenceSession("models/encoder.onnx", providers=["CPUExecutionProvider"]).run(None, {"x": x})[0]
onnxruntime.InferenceSession("models/onnx/decoder.onnx", providers=["CPUExecutionProvider"]).run(None, {"x": x})
exact = x @ onnx.numpy_helper.to_array(onnx.load("models/encoder.onnx").graph.initializer[0])
print("accuracy:")
print(np.mean(np.abs(y - exact) < 1e-2))
"""


def test_only_the_model_that_ruins_the_metric_loses_its_precision(samples):
    Path("evaluate.py").write_text(EVALUATE)
    result = onnxopt.optimize("models", "fast", inputs=samples, metric=[sys.executable, "evaluate.py"], **INT8)
    assert result.metric.original == result.metric.result == 1 and result.metric.tightened == ("encoder.onnx",)
    assert result.metric.runs <= 8 and not any("does not judge" in warning for warning in result.warnings)
    assert operators("fast/encoder.onnx") == {"MatMul"} and "MatMul" not in operators("fast/onnx/decoder.onnx")


def closeness(path="models/encoder.onnx"):
    x = normal(64, 256)
    y = onnxruntime.InferenceSession(str(path), providers=["CPUExecutionProvider"]).run(None, {"x": x})[0]
    return -float(np.abs(y - x @ normal(256, 256)).mean()) - 1


@pytest.mark.parametrize("metric", [closeness, lambda path: closeness(path)])
@pytest.mark.parametrize(("bound", "is_quantized"), [(0.5, True), (0.999, False)])
def test_a_function_is_a_metric_and_may_be_negative(samples, metric, bound, is_quantized):
    result = onnxopt.optimize(
        "models/encoder.onnx", "fast.onnx", inputs=samples, metric=metric, bounds={"metric": bound}, **INT8
    )
    assert ("MatMul" not in operators("fast.onnx")) == is_quantized and result.output == Path("fast.onnx")
    assert result.metric.result == pytest.approx(closeness("fast.onnx")) and result.metric.result >= bound - 2.001


@pytest.mark.parametrize(
    ("code", "message"),
    [("print(1)", "did not load"), ("print('done')", "last line is 'done'"), ("1 / 0", "ZeroDivisionError")],
)
def test_a_metric_that_does_not_work_is_refused_before_any_work(code, message):
    Path("evaluate.py").write_text(code)
    done = cli("optimize", "models", "-o", "fast", "--metric", f'"{sys.executable}" evaluate.py')
    assert done.exit_code == 2 and message in done.stderr and not Path("fast").exists()


def test_nothing_is_saved_if_an_exact_result_misses_the_metric():
    numbers = iter([1.0, 0.5])
    with pytest.raises(onnxopt.OnnxoptError, match="Nothing was saved"):
        onnxopt.optimize("models/encoder.onnx", "fast.onnx", metric=lambda path: next(numbers))
    assert not Path("fast.onnx").exists()


def test_a_metric_that_keeps_its_first_session_is_refused():
    session = functools.cache(lambda: onnxruntime.InferenceSession("models/encoder.onnx"))

    def metric():
        return session().run(None, {"x": normal(2, 256)})[0].max()

    with pytest.raises(onnxopt.InputError, match="ran none of the optimized models"):
        onnxopt.optimize("models/encoder.onnx", "fast.onnx", metric=metric, verify=False)
    assert not Path("fast.onnx").exists()


def test_a_metric_must_run_the_model_and_return_a_number():
    with pytest.raises(onnxopt.InputError, match="did not load and run"):
        onnxopt.optimize("models", "fast", metric=lambda: len([onnxruntime.InferenceSession("models/encoder.onnx")]))
    with pytest.raises(onnxopt.InputError, match="returned None"):
        onnxopt.optimize("models", "fast", metric=lambda path: None)


def test_a_lossy_model_that_the_metric_never_runs_is_named(samples):
    result = onnxopt.optimize("models", "fast", inputs=samples, metric=closeness, bounds={"metric": 0.5}, **INT8)
    assert [warning.split()[0] for warning in result.warnings if "does not judge" in warning] == ["onnx/decoder.onnx"]
