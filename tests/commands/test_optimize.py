import contextlib
import json
import os
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import onnx_graphsurgeon as gs
import onnx_ir
import pytest

import onnxopt
from onnxopt import pipeline
from onnxopt.data.dataset import Stored
from onnxopt.graph import Tensor, from_proto
from onnxopt.optimizer import verification
from onnxopt.optimizer.rounding import nudge
from onnxopt.options import InputOptions
from onnxopt.passes.rules import Pass
from onnxopt.pipeline.catalog import PASSES
from onnxopt.precision.half import conversion as precision
from onnxopt.runtime import answers
from onnxopt.runtime.comparison import Tolerance
from onnxopt.runtime.isolation import Child
from onnxopt.runtime.reference import Case, Reference
from onnxopt.session import Session, workspace
from tests.examples import AFFINE, ENDLESS, MODELS, cli, normal, parse, run, write
from tests.runtime import faults


def change_a_weight(model):
    weight = next(iter(model.graph.initializers))
    weight.const = Tensor.of(weight.const.array() + 1)


def assume_one_row(model):
    model.graph.inputs[0].info = onnx.helper.make_tensor_value_info("x", 1, [1, 3])


def raise_an_error(model):
    raise IndexError("oops")


@pytest.fixture
def add_passes(monkeypatch):
    """Put passes, each a function that edits the model, in place of the real ones."""

    def add(**functions):
        def run_them(model, plan, evaluate, progress):
            outcome = pipeline.Outcome()
            for name in filter(plan.selects, functions):
                functions[name](model)
                outcome.rewrites[name] += 1
            return outcome

        for name in functions:
            monkeypatch.setitem(PASSES, name, Pass(name))
        monkeypatch.setattr(pipeline, "run", run_them)

    return add


@pytest.mark.parametrize("name", ["attention", "conv_block", "lstm_cell"])
def test_the_example_models_verify_at_two_sizes(name):
    result = onnxopt.optimize(MODELS / f"{name}.onnx", recover=False)
    assert result.verified and not result.warnings
    assert [sizes["batch"] for sizes in result.verification.sizes[:2]] == [1, 2]
    onnx.checker.check_model(result.model, full_check=True)


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [(lambda m: m, lambda m: m), (onnx_ir.from_proto, onnx_ir.to_proto), (gs.import_onnx, gs.export_onnx)],
)
def test_each_kind_of_model_comes_back_as_that_kind_and_stays_unchanged(wrap, unwrap):
    given = wrap(parse(AFFINE))
    before = unwrap(given).SerializeToString()
    result = onnxopt.optimize(given, dims={"n": 1}, fix_shapes=True, verify=False)
    assert type(result.model) is type(given) and unwrap(given).SerializeToString() == before
    assert run(unwrap(result.model), x=np.ones((1, 3), "f"))[0].tolist() == [[2, 4, 6]]


def test_an_onnx_ir_model_with_external_data(tmp_path):
    model = parse("g (float[2, 64] x) => (float[2, 64] y) { y = MatMul (x, w) }", w=normal(64, 64))
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="m.bin")
    result = onnxopt.optimize(onnx_ir.load(tmp_path / "m.onnx"), verify=False)
    (y,) = run(onnx_ir.to_proto(result.model), x=normal(2, 64))
    np.testing.assert_allclose(y, normal(2, 64) @ normal(64, 64), atol=1e-4)


def test_what_is_not_a_model():
    with pytest.raises(onnxopt.InputError, match="bytes is not a model"):
        onnxopt.optimize(b"")


@pytest.mark.parametrize(
    ("fault", "reason"),
    [(change_a_weight, "the output 'y' differs"), (assume_one_row, "cannot be run"), (raise_an_error, "IndexError")],
)
def test_the_pass_at_fault_is_left_out(tmp_path, add_passes, fault, reason):
    add_passes(first=id, faulty=fault, last=id)
    result = onnxopt.optimize(write(tmp_path / "m.onnx"), tmp_path / "out.onnx")
    assert [d.name for d in result.dropped] == ["faulty"] and reason in result.warnings[0]
    assert [p.name for p in result.passes] == ["first", "last"] and result.verified
    assert run(tmp_path / "out.onnx", x=np.ones((2, 3), "f"))[0].tolist() == [[2, 4, 6]] * 2
    assert sorted(path.name for path in tmp_path.iterdir()) == ["m.onnx", "out.onnx"]


def test_two_faulty_passes_and_strict(tmp_path, add_passes):
    add_passes(bad=change_a_weight, good=id, worse=change_a_weight)
    result = cli("optimize", write(tmp_path / "m.onnx"), "--strict", "--json")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["verified"]) == (1, True)
    assert [d["name"] for d in report["dropped"]] == ["bad", "worse"] and "'worse' was left out" in result.stderr


def test_a_wrong_model_never_replaces_the_output(tmp_path, add_passes):
    add_passes(faulty=change_a_weight)
    before = (path := write(tmp_path / "m.onnx")).read_bytes()
    with pytest.raises(onnxopt.OnnxoptError, match="differs"):
        onnxopt.optimize(path, path, recover=False)
    assert path.read_bytes() == before and list(tmp_path.iterdir()) == [path]
    assert onnxopt.optimize(path, recover=False, atol=100).verified


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("y = my.Op (x)", "cannot be run"),
        ("y = RandomNormalLike (x)", "differs from itself"),
        ("y = Sub (x, x)", "nearly zero"),
    ],
)
def test_not_verified_is_saved_with_the_reason(tmp_path, body, reason):
    path = write(tmp_path / "m.onnx", f"g (float[4] x) => (float[4] y) {{ {body} }}")
    result = cli("optimize", path)
    assert result.exit_code == 0 and "not verified" in result.stdout and reason in result.stdout
    assert (tmp_path / "m.opt.onnx").exists()


def test_an_endless_loop_is_given_up_on(monkeypatch):
    monkeypatch.setattr("onnxopt.optimizer.job.LEAST_RUN_SECONDS", 0.05)
    assert "One run takes more than 0.05 s" in onnxopt.optimize(parse(ENDLESS)).verification.reason


@pytest.fixture
def scripted(tmp_path, monkeypatch):
    """Verify a result, where each model's output on each sample is 1 and as much more as `moves` says."""

    def verify(moves, precision="fp32"):
        def opened(reference, trial):
            name = trial.model.stem if trial.model.stem in ("original", "result") else "nudged"
            return contextlib.nullcontext(SimpleNamespace(run=lambda feed: {"y": one + moves[name][feed["place"]]}))

        text = "g (float[2] x) => (float[2] y) <float[2,2] w = {1, 2, 3, 4}> { y = MatMul (x, w) }"
        one, places = np.ones(4, "f"), range(len(moves["result"]))
        monkeypatch.setattr(Reference, "open", opened)
        monkeypatch.setattr(Child, "call", lambda child, function, *arguments, progress=None: function(*arguments))
        cases = [Case(Stored.write({"place": at}, tmp_path), Stored.write({"y": one}, tmp_path)) for at in places]
        with Session(write(tmp_path / "original.onnx", text), InputOptions()) as session:
            verifier = verification.Verifier(session, lambda: Reference(cases), Tolerance())
            verifier.tolerance = Tolerance(precision=precision)
            return verifier.check(tmp_path / "result.onnx")

    return verify


@pytest.mark.parametrize(("own", "error", "passes"), [(2e-4, 6e-4, True), (2e-4, 2e-3, False), (0.1, -0.1, False)])
@pytest.mark.parametrize("witness", ["original", "nudged"])
def test_the_tolerance_widens_only_to_the_rounding_that_the_original_shows(scripted, own, error, passes, witness):
    with contextlib.nullcontext() if passes else pytest.raises(verification.MismatchError):
        assert not scripted({"original": [0], "nudged": [0], witness: [own], "result": [error]}).reason


@pytest.mark.parametrize(
    ("own", "errors", "passes"),
    [
        ([1e-4, 2e-5, 1e-6], [1e-4, 3e-4, 1e-6], True),  # one feed is unlucky
        ([1e-4, 2e-5, 1e-6], [3e-4, 3e-4, 3e-4], False),  # it is as wrong where nothing is amplified
        ([1e-4, 2e-5, 1e-6], [1e-4, 6e-4, 1e-6], False),  # rounding goes that far on no feed
        ([2e-2, 2e-5, 1e-6], [1e-6, 3e-4, 1e-6], False),  # a jump is no rounding
    ],
)
def test_all_samples_show_how_far_rounding_can_go(scripted, own, errors, passes):
    with contextlib.nullcontext() if passes else pytest.raises(verification.MismatchError):
        assert not scripted({"original": own, "nudged": [0, 0, 0], "result": errors}).reason


@pytest.mark.parametrize(("shift", "is_dropped"), [(0, False), (0.02, True)])
def test_a_softmax_that_amplifies_rounding_blames_only_what_is_wrong(shift, is_dropped):
    """The logits are large and nearly tied, and the weights are Constant nodes, as Paddle exports them."""
    rng = np.random.default_rng(0)
    weights = (rng.normal(0, 40, (256, 1)) + rng.normal(0, 0.02, (256, 4))).astype("f")
    model = parse("g (float[4,256] x) => (float[4,4] y) { logits = MatMul (x, w) y = Softmax (logits) }")
    model.graph.node.insert(
        0, onnx.helper.make_node("Constant", [], ["w"], value=onnx.numpy_helper.from_array(weights))
    )

    def regroup(graph):
        """x @ w -> (3 x) @ (w / 3), and one logit moves by about `shift`."""
        import onnx_graphsurgeon as gs

        product = next(node for node in graph.nodes if node.op == "MatMul")
        factor = gs.Constant("factor", np.array(3, "f"))
        tripled = graph.layer(op="Mul", inputs=[product.inputs[0], factor], outputs=["tripled"])[0]
        product.inputs = [tripled, gs.Constant("thirds", weights / 3 + np.float32([shift / 48, 0, 0, 0]))]
        graph.cleanup().toposort()

    feeds = [{"x": rng.normal(0, 1, (4, 256)).astype("f")} for _ in range(16)]
    result = onnxopt.optimize(model, inputs=feeds, plugins=[regroup], passes=[])
    assert result.verified and bool(result.dropped) == is_dropped


@pytest.mark.parametrize(
    ("by_runtime", "by_nudge", "error", "precision", "is_saved"),
    [
        (0.02, 0.01, -0.03, "fp32", True),
        (0.02, 0.01, -0.5, "fp32", False),
        (0, 0.05, -0.1, "fp32", False),
        (0.5, 1, 2.3, "fp32", True),  # rounding leaves nothing of the output
        (0.5, 1, 5, "fp32", False),
        (0.5, 0, 1, "fp32", False),  # the runtime may be at fault
        (0.1, 1, 2.3, "fp32", False),
        (0, 0.05, -0.1, "int8", True),
        (0, 0.05, -0.5, "int8", False),
    ],
)
def test_an_output_that_rounding_moves_as_far_is_not_judged(scripted, by_runtime, by_nudge, error, precision, is_saved):
    with contextlib.nullcontext() if is_saved else pytest.raises(verification.MismatchError):
        verdict = scripted({"original": [by_runtime], "nudged": [by_nudge], "result": [error]}, precision)
        assert "amplifies rounding" in verdict.reason
        assert (list(verdict.left_out), verdict.outputs) == (["y"], ())


def test_a_nudge_moves_only_weights_and_only_their_last_bit():
    weights = normal(8, 8)
    model = from_proto(
        parse("g (float[8] x) => (float[8] y) { t = MatMul (x, w) y = Add (t, b) }", w=weights, b=weights[0])
    )
    assert nudge(model, seed=0)
    nudged, bias = (node.inputs[1].const.array() for node in model.graph.sorted())
    assert set(np.unique(nudged.view(np.int32) - weights.view(np.int32))) == {-1, 0, 1}
    np.testing.assert_array_equal(bias, weights[0])


def test_strict_fails_a_precision_whose_error_was_not_measured():
    branches = """<then_branch = t () => (float[64] a) { a = MatMul (x, w) },
                   else_branch = e () => (float[64] b) { b = Identity (x) }>"""
    text = f"""g (float[64] x) => (float[64] y) <float two = {{2}}> {{
        s = Sin (x) m = ReduceMax <keepdims = 0> (s) c = Greater (m, two) y = If (c) {branches}
    }}"""
    result = onnxopt.optimize(parse(text, w=normal(64, 64)), precision="fp16")
    assert result.verified and result.strict_failures == ("the error in fp16 was not measured",)


def test_a_file_in_fp16_that_does_not_load_is_not_saved(tmp_path, monkeypatch):
    model = parse("g (float[4] x) => (float[4] y) { y = MatMul (x, w) }", w=normal(4, 4))
    convert = precision.convert

    def spoil(converted, *arguments):
        conversion = convert(converted, *arguments)
        converted.graph.output_infos[0].type.tensor_type.elem_type = onnx.TensorProto.INT64
        return conversion

    monkeypatch.setattr(precision, "convert", spoil)
    with pytest.raises(onnxopt.OnnxoptError, match="in fp16 ONNX Runtime cannot run it"):
        onnxopt.optimize(model, tmp_path / "out.onnx", precision="fp16")
    assert not list(tmp_path.iterdir())


def test_strict_fails_what_is_not_verified(tmp_path):
    assert cli("optimize", write(tmp_path / "m.onnx"), "--strict", "--no-verify").exit_code == 1


@pytest.mark.parametrize(("fault", "reason"), [(faults.crash, "crashed"), (faults.hang, "hung")])
def test_a_runtime_that_fails_on_the_original(monkeypatch, fault, reason):
    monkeypatch.setattr(workspace, "HANG_SECONDS", 0.3 if fault is faults.hang else 600)
    monkeypatch.setattr(answers, "collect_answers", fault)
    result = onnxopt.optimize(parse(AFFINE))
    assert not result.verified and f"ONNX Runtime {reason}" in result.verification.reason


def test_a_runtime_that_crashes_on_every_result(tmp_path, monkeypatch):
    call = Child.call
    monkeypatch.setattr(Child, "call", lambda child, *_, **settings: call(child, faults.crash))
    with pytest.raises(onnxopt.OnnxoptError, match=r"Nothing was saved.*crashed"):
        onnxopt.optimize(parse(AFFINE), tmp_path / "out.onnx", passes=[])
    assert not list(tmp_path.iterdir())


def test_an_input_with_a_default_is_verified_both_ways(add_passes):
    def freeze_wrongly(model):
        w = model.graph.inputs[1]
        model.graph.replace(w, type(w)("frozen", w.default))

    add_passes(faulty=freeze_wrongly)
    model = parse("g (float[3] x, float[3] w = {1, 2, 3}) => (float[3] y) { y = Mul (x, w) }")
    assert [d.name for d in onnxopt.optimize(model).dropped] == ["faulty"]


def test_what_the_runtime_gets_wrong_in_the_original_is_not_held_against_the_result():
    text = (Path(__file__).parents[1] / "hazards" / "stale_value_info_batch_one.onnxtxt").read_text()
    assert onnxopt.optimize(onnx.parser.parse_model(text), recover=False).verified


def test_external_data_is_verified_in_place(tmp_path):
    model = parse("g (float[n, 64] x) => (float[n, 64] y) { y = MatMul (x, w) }", w=normal(64, 64))
    onnx.save(model, path := tmp_path / "m.onnx", save_as_external_data=True, location="m.onnx.data")
    assert onnxopt.optimize(path, path).verified
    np.testing.assert_allclose(run(path, x=normal(1, 64))[0], normal(1, 64) @ normal(64, 64), atol=1e-4)


def test_sequences_strings_and_maps_verify():
    model = parse("""g (seq(float[2]) s, string[2] t, float[1, 2] p) => (seq(float[2]) a, string[2] b, seq(map(int64, float)) c)
    { a = Identity (s) b = Identity (t) c = ai.onnx.ml.ZipMap <classlabels_int64s = [4, 5]> (p) }""")  # noqa: E501
    model.opset_import.add(domain="ai.onnx.ml", version=3)
    assert onnxopt.optimize(model, recover=False).verification.reason == ""


@pytest.mark.parametrize("output", ["m.onnx", "out.onnx"])
def test_the_result_outlives_its_files(tmp_path, output):
    weight = normal(96, 96)
    model = parse("g (float[2, 96] x) => (float[2, 96] y) { t = MatMul (x, w) y = Neg (t) }", w=weight)
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="m.bin")
    result = onnxopt.optimize(tmp_path / "m.onnx", tmp_path / output, verify=False)
    assert any("m.bin is left over" in warning for warning in result.warnings) == (output == "m.onnx")
    for file in tmp_path.iterdir() if os.name == "posix" else ():
        file.unlink()
    np.testing.assert_allclose(run(result.model, x=normal(2, 96))[0], -normal(2, 96) @ weight, atol=1e-4)
