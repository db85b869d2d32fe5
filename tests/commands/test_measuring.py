"""`optimize` keeps what measures best, and remembers it. The times here are made up, and the builds are real."""

import json

import onnx
import pytest

import onnxopt
from onnxopt.analysis.cost.processors import PROCESSORS
from onnxopt.optimizer.measuring import gauges, probe
from onnxopt.optimizer.tuning import judge
from onnxopt.runtime import duel
from onnxopt.runtime.isolation import Child
from onnxopt.runtime.runner import RunError
from onnxopt.session import Workspace
from onnxopt.storage.cache import read_entry, write_entry
from tests.examples import MODELS, cli, normal, run, write
from tests.passes.programs import program
from tests.support import ops
from tests.tensorrt_support import needs_rtx

DENSE = "x[1,128,384]: MatMul(Relu(MatMul(Identity(x), V[384,1536])), W[1536,384])"


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ONNXOPT_CACHE_DIR", str(tmp_path / "cache"))


class Machine:
    """One whose rates favour convolutions. `speedup(first, second, is_block)` says what it really does."""

    def __init__(self, monkeypatch, folder):
        self.duels, self.speedup, self.model = 0, lambda *_: 1.0, folder / "model.onnx"
        onnx.save(program(DENSE), self.model)
        self.timed = []
        real = Child.call

        def call(child, function, *arguments, **settings):
            if function is not duel.duel:
                return real(child, function, *arguments, **settings)
            first, second, feed, terms = arguments
            self.timed.append((onnx.load(first), onnx.load(second), feed))
            self.duels += 1
            speedup = self.speedup(ops(onnx.load(first)), ops(onnx.load(second)), terms.other_weights > 0)
            return duel.Score(2, 2 / speedup, speedup, is_consistent=True)

        monkeypatch.setattr(Child, "call", call)
        monkeypatch.setattr(gauges, "host_rates", lambda workspace: PROCESSORS["avx512"])

    def optimize(self, **options):
        return onnxopt.optimize(self.model, target="ort-cpu", verify=False, **options)


@pytest.fixture
def machine(monkeypatch, tmp_path):
    return Machine(monkeypatch, tmp_path)


def convolutions_gain(ratio):
    return lambda first, second, is_block: ratio if second["Conv"] > first["Conv"] else 1.0


def test_a_spelling_that_wins_is_kept(machine):
    machine.speedup = convolutions_gain(1.2)
    result = machine.optimize()
    assert ops(result.model)["Conv"] == 2
    assert (result.gain.measured, result.gain.speedup, result.gain.overruled) == (True, 1.2, 0)
    assert result.gain.blocks_timed


def test_a_spelling_that_loses_is_refused_and_the_summary_says_where_the_time_goes(machine):
    machine.speedup = convolutions_gain(0.9)
    result = cli("optimize", machine.model, "--target", "ort-cpu", "--explain", "linear-as-conv").stdout
    assert not ops(onnx.load(machine.model.with_suffix(".opt.onnx")))["Conv"]
    assert "it measured slower on this machine" in result
    assert "nothing to gain that can be measured. The time goes to MatMul" in result


def test_a_result_that_loses_as_a_whole_gives_up_its_spellings_first(machine):
    machine.speedup = lambda first, second, is_block: 0.9 if second["Conv"] and not is_block else 1.0
    result = machine.optimize()
    assert (ops(result.model), result.gain.withheld) == ({"MatMul": 2, "Relu": 1}, ("linear-as-conv",))


def test_and_at_last_every_pass(machine):
    machine.speedup = lambda first, second, is_block: 1.0 if first == second else 0.9
    result = machine.optimize()
    assert (result.passes, result.gain.speedup) == ((), 1.0)
    assert result.after == result.before


@pytest.mark.parametrize("ratio", [0.9, 1.2])
def test_a_second_run_times_nothing_and_gives_the_same_bytes(machine, ratio):
    machine.speedup = convolutions_gain(ratio)
    first = machine.optimize()
    machine.speedup, machine.duels = convolutions_gain(1 / ratio), 0
    second = machine.optimize()
    assert (machine.duels, first.gain.remembered, second.gain.remembered) == (0, False, True)
    assert first.model.SerializeToString() == second.model.SerializeToString()


def test_a_damaged_or_outdated_memory_is_measured_again(machine, tmp_path):
    machine.optimize()
    (entry,) = (tmp_path / "cache").glob("measurements-*/*.json")
    stored = read_entry(entry)
    entry.write_text(json.dumps(json.loads(entry.read_text()) | {"gain": stored["gain"] | {"speedup": "fast"}}))
    assert not machine.optimize().gain.remembered
    write_entry(entry, stored | {"result": "another model"})
    assert not machine.optimize().gain.remembered
    assert machine.optimize().gain.remembered


@pytest.mark.parametrize(
    "damage",
    [b"", b"[]", b"7", b"null", b'"text"', b"{}", b"\xff\xfe\0", b"[" * 100_000, "truncated", "retyped", "a folder"],
    ids=lambda damage: repr(damage[:10]),
)
def test_a_damaged_cache_entry_is_no_entry(tmp_path, damage):
    write_entry(path := tmp_path / "entry.json", {"rate": 1.5, "names": ("a",)})
    assert read_entry(path) == {"rate": 1.5, "names": ["a"]}
    whole = path.read_bytes()
    path.unlink()
    if damage == "a folder":
        path.mkdir()
        write_entry(path, {})
    else:
        path.write_bytes({"truncated": whole[:-9], "retyped": whole.replace(b"1.5", b'"1.5"')}.get(damage, damage))
    assert read_entry(path) is None


@pytest.mark.parametrize("options", [{"processor": "avx512"}, {"passes": ["linear-as-conv", "shuffles"]}])
def test_nothing_is_timed_where_the_user_has_chosen(machine, options):
    gain = machine.optimize(**options).gain
    assert (machine.duels, gain.measured) == (0, False)


def test_the_default_target_only_estimates(machine):
    summary = cli("optimize", machine.model).stdout
    assert "By the estimate there is nothing to gain" in summary and "time goes" not in summary
    assert "Estimated: " in cli("optimize", MODELS / "segmentation_head.onnx", "-o", machine.model).stdout
    assert not machine.duels


def test_nothing_is_estimated_from_sizes_that_only_a_run_can_tell(machine):
    text = """g (float[2,8] x, int64[n] sizes) => (float[?,?] y) { t = Expand (x, sizes) y = Sin (t) }"""
    model, feed = write(machine.model, text), {"x": normal(2, 8), "sizes": [4096, 2, 8]}
    gain = onnxopt.optimize(model, verify=False).gain
    assert (gain.speedup, gain.time_shares) == (None, {})
    assert machine.optimize(inputs=feed).gain.measured  # by the estimate it is too quick to time


@pytest.mark.parametrize("convert_io", [False, True])
def test_what_is_timed_is_the_file_that_is_saved(machine, tmp_path, convert_io):
    machine.speedup = lambda *_: 1.5
    machine.optimize()  # what is remembered of fp32 says nothing of fp16
    machine.timed.clear()
    gain = machine.optimize(output=tmp_path / "out.onnx", precision="fp16", convert_io=convert_io).gain
    ((first, second, feed),) = machine.timed
    assert (gain.speedup, gain.remembered) == (1.5, False)
    saved = onnx.load(tmp_path / "out.onnx")
    assert ops(second) == ops(saved) and (run(second, **feed)[0] == run(saved, **feed)[0]).all()
    assert (first == onnx.load(machine.model)) != convert_io
    assert run(first, **feed)[0].shape == run(second, **feed)[0].shape


def test_after_tuning_the_gain_is_that_of_the_saved_file(machine, monkeypatch):
    monkeypatch.setattr(judge, "_SECONDS", 0)
    machine.speedup = lambda *_: 0.5
    result = machine.optimize(precision="fp16", tune=True, budget=0)
    ((first, second, _),) = machine.timed
    assert (result.gain.speedup, first, ops(second)) == (0.5, onnx.load(machine.model), ops(result.model))


def test_no_pass_is_blamed_for_what_the_precision_costs(machine):
    machine.speedup = lambda first, second, is_block: 1.0 if first["Cast"] else 0.5
    gain = machine.optimize(precision="fp16").gain
    assert (gain.speedup, gain.withheld) == (0.5, ())


def test_the_estimate_for_fp32_is_not_given_for_fp16(machine):
    result = cli("optimize", machine.model, "--precision", "fp16")
    assert "The gain is not measured" in result.stdout
    assert "Verified the result before converting to fp16" in result.stdout


def test_a_model_that_cannot_be_timed_is_saved_by_the_estimate(machine):
    def refuse(*_):
        raise RunError("One run takes more than 3 s.")

    machine.speedup = refuse
    result = machine.optimize()
    assert (ops(result.model)["Conv"], result.gain.why_not_measured) == (2, "One run takes more than 3 s")


@pytest.mark.parametrize(("kind", "leaning"), [("avx2", 1), ("avx512", 0.97)])
def test_the_probe_recovers_the_rates_that_its_times_follow_from(kind, leaning):
    rates = PROCESSORS[kind]
    times = {
        "wide": 2 * 256 * 512 * (512 + rates.ramp) / rates.flops_per_ns,
        "narrow": 2 * 4096 * 32 * (32 + rates.ramp) / rates.flops_per_ns,
        "layer": 1000,
        "conv": 1000 * rates.blocked_share / leaning,
        "pass": 3 * 2**21 / rates.bytes_per_ns,
        "weights": 4 * 1536**2 / rates.weight_bytes_per_ns,
        "packing": 2**19 / rates.packed_bytes_per_ns,
    }
    assert probe.rates_from(times, rates.block) == pytest.approx(rates)


def test_the_probe_runs_once(monkeypatch):
    monkeypatch.setattr(probe, "_SECONDS", 0)
    messages = []
    with Workspace(messages.append) as workspace:
        assert probe.host_rates(workspace) == probe.host_rates(workspace)
    assert messages == ["Timing this processor"]


def test_a_duel_sums_up_its_rounds(monkeypatch, tmp_path):
    def scored(*rounds):
        monkeypatch.setattr(duel, "_session", lambda first, *_: [r if first == "a" else r[::-1] for r in rounds])
        return duel.duel("a", "b", {}, duel.Terms(0, 60))

    assert scored((2, 1), (2, 1), (9, 1)) == duel.Score(2000, 1000, 2, is_consistent=True)
    assert scored((1, 1.05), (1, 1.05), (1, 1.05), (1, 0.5)).shows_loss(0.02)
    assert not scored((1, 2), (1, 2), (1, 2), (2, 1), (2, 1)).shows_loss(0.02)


def test_a_duel_runs_both_models(tmp_path):
    model = write(tmp_path / "m.onnx")
    with pytest.raises(RunError, match="missing"):
        duel.duel(model, model, {}, duel.Terms(0, 60))


@needs_rtx
def test_tensorrt_compares_real_builds_at_the_users_precision_and_range(tmp_path):
    options = (
        "--target",
        "tensorrt",
        "--precision",
        "fp16",
        "--dim",
        "batch=1:2:4",
        "--dim",
        "length=16",
        "--no-verify",
    )
    output = tmp_path / "result.onnx"
    gain = json.loads(cli("optimize", MODELS / "attention.onnx", "-o", output, *options, "--json").stdout)["gain"]
    built = onnxopt.build(output, dims={"batch": (1, 2, 4), "length": 16})
    assert (gain["kernels_after"], gain["fused_attention_after"]) == (built.kernels, built.fused_attention)
    assert gain["kernels_after"] <= gain["kernels_before"]
    assert gain["fused_attention_before"] == 1


@needs_rtx
@pytest.mark.parametrize("harm", [(1, 0), (0, -1)])
def test_tensorrt_never_gets_more_kernels_or_less_fused_attention(monkeypatch, harm):
    original = ops(onnx.load(MODELS / "attention.onnx"))

    def count(gauge, label, model, shows_progress):
        is_harmed = ops(onnx.load(model))["Transpose"] < original["Transpose"] - 1
        return gauges._Counts(10 + harm[0] * is_harmed, 1 + harm[1] * is_harmed)

    monkeypatch.setattr(gauges.EngineGauge, "_count", count)
    gain = onnxopt.optimize(MODELS / "attention.onnx", target="tensorrt", verify=False).gain
    assert (gain.kernels_after, gain.fused_attention_after) == (10, 1)
    assert "shuffles" in gain.withheld
