import json
import random

import onnx
import pytest

import onnxopt
from onnxopt import graph, pipeline
from onnxopt.commands.backends import ORT_CPU, TENSORRT, Prepared
from onnxopt.optimizer.tuning import judge
from onnxopt.optimizer.tuning.choices import load_choices
from onnxopt.optimizer.tuning.search import Change, search
from onnxopt.passes.rules import Pass
from onnxopt.pipeline.catalog import PASSES
from onnxopt.runtime.contest import Entry as Timed
from onnxopt.runtime.runner import Lap
from onnxopt.runtime.settings import Settings
from onnxopt.runtime.timing import summarize
from onnxopt.session import Workspace
from onnxopt.targets.tensorrt.build import BuildResult
from tests.examples import AFFINE, MODELS, cli, parse, write
from tests.passes.programs import program

FLOAT16 = onnx.TensorProto.FLOAT16
GAINS = {"helps": 3, "harms": -2, "shy": 1, "idle": 5}
"""What each made-up pass really saves. The cost model applies the first two, and `idle` never matches."""


@pytest.fixture
def tuned(tmp_path, monkeypatch):
    """Tune the made-up passes, whose model says in its description which of them were applied."""
    for name in GAINS:
        monkeypatch.setitem(PASSES, name, Pass(name, optional=True))

    def build(plan):
        model, outcome = graph.from_proto(parse(AFFINE)), pipeline.Outcome()
        outcome.rewrites.update(
            n for n in ("helps", "harms", "shy") if plan.selects(n) and (n != "shy" or plan.forces(n))
        )
        model.shell.doc_string = " ".join(outcome.rewrites)
        return model, outcome

    def run(budget=1e6, interrupt_at=None, input_gain=0, **plan):
        calls = []

        def by_gains(*models):
            calls.append(models)
            if len(calls) == interrupt_at:
                raise KeyboardInterrupt
            old, new = (sum(map(GAINS.get, onnx.load(model).doc_string.split())) or input_gain for model in models)
            return Change("better" if new > old else "worse" if new < old else "same")

        return search(build, by_gains, write(tmp_path / "m.onnx"), pipeline.Plan(**plan), budget, tmp_path, None)

    return run


def test_only_alternatives_that_give_a_new_model_are_measured_and_the_better_are_kept(tuned):
    plan, tuning = tuned()
    assert (plan.skip, plan.force, tuning.stopped) == (("harms",), ("shy",), None)
    assert [(t.choice, t.family, t.change.verdict) for t in tuning.trials] == [
        ("skip", "helps", "worse"),
        ("skip", "harms", "better"),
        ("force", "shy", "better"),
    ]


def test_an_interrupt_keeps_the_best_so_far(tuned):
    plan, tuning = tuned(interrupt_at=4)
    assert (plan.skip, plan.force, tuning.stopped) == (("harms",), (), "interrupt")


def test_the_budget_ends_the_search(tuned):
    plan, tuning = tuned(budget=0)
    assert (plan, tuning.trials, tuning.stopped) == (pipeline.Plan(), (), "budget")


@pytest.mark.parametrize(("input_gain", "reverted"), [(2, False), (9, True)])
def test_the_result_is_never_worse_than_the_input(tuned, input_gain, reverted):
    plan, tuning = tuned(input_gain=input_gain)
    assert tuning.untuned.verdict == "worse" and tuning.reverted == reverted == (plan.passes == ())


def test_the_last_resort_keeps_the_passes_that_keep_tensorrt_right(tuned):
    plan, tuning = tuned(input_gain=9, target="tensorrt", skip=("trt-int8",))
    selected = set(filter(plan.selects, PASSES))
    assert tuning.reverted and selected == {*plan.destination.corrective_passes} - {"trt-int8"} >= {"trt-vectors"}


@pytest.mark.parametrize("convert_io", [False, True])
def test_tuning_measures_in_the_precision_of_the_result(tmp_path, monkeypatch, convert_io):
    models = []

    def contest(child, loaders, feed, schedule):
        for loader in loaders:
            models.append(onnx.load(loader.args[0]))
            with loader() as runner:
                runner.run(feed)
        return [timed(2, 2), timed(1, 1)]

    monkeypatch.setattr(judge, "guarded_contest", contest)
    options = {"target": "ort-cpu", "precision": "fp16", "convert_io": convert_io, "tune": True, "budget": 0}
    result = onnxopt.optimize(program("x[4,64]: Relu(MatMul(Identity(x), W[64,64]))"), **options)
    assert [{weights.data_type for weights in model.graph.initializer} for model in models] == [{FLOAT16}] * 2
    assert models[1] == result.model


def timed(*sessions):
    return Timed(latency=summarize([[[Lap(seconds)]] for seconds in sessions * 4]), paired=True)


@pytest.mark.parametrize(
    ("new", "kernels", "verdict"),
    [
        (timed(1, 1), (5, 5), "better"),
        (timed(1, 4), (5, 5), "same"),
        (timed(2, 2), (5, 4), "better"),
        (timed(1, 1), (5, 6), "worse"),
        (timed(4, 4), (5, 4), "worse"),
        (timed(2, 2), (None, 9), "better"),
        (Timed("it crashed"), (5, 4), "worse"),
    ],
)
def test_better_means_a_repeated_gain_and_no_loss(monkeypatch, new, kernels, verdict):
    def built(model, staging):
        return Prepared(build=BuildResult(model, "", {}, built=kernels[model] is not None, kernels=kernels[model]))

    monkeypatch.setattr(type(TENSORRT), "prepare", staticmethod(built))
    monkeypatch.setattr(judge, "guarded_contest", lambda *_: [timed(2, 2), new])
    with Workspace() as workspace:
        assert judge.RuntimeJudge(workspace, {}, Settings(), [ORT_CPU, TENSORRT])(0, 1).verdict == verdict


def test_choices_replay_to_the_same_bytes(tmp_path, monkeypatch):
    monkeypatch.setattr(judge, "_SECONDS", 0)
    model, choices, first, second = MODELS / "conv_block.onnx", tmp_path / "c.json", tmp_path / "a", tmp_path / "b"
    result = cli("optimize", model, "-o", first, "--target", "ort-cpu", "--tune", "--budget", 1, "--choices", choices)
    assert result.exit_code == 0 and "untuned, against the input" in result.stdout
    assert onnxopt.optimize(model, second, choices=choices, verify=False).target == "ort-cpu"
    assert first.read_bytes() == second.read_bytes()


VERSION_1 = {
    "version": 1,
    "target": "tensorrt",
    "processor": "avx2",
    "passes": None,
    "skip": ["dce"],
    "force": [],
    "sizes": {"n": 2},
}


def test_version_1_opens_and_a_newer_one_says_so(tmp_path):
    (path := tmp_path / "c.json").write_text(json.dumps(VERSION_1))
    assert load_choices(path, pipeline.Plan()) == pipeline.Plan("tensorrt", None, ("dce",), {"n": 2}, (), "avx2")
    with pytest.raises(onnxopt.InputError, match="target tensorrt"):
        load_choices(path, pipeline.Plan("ort-cpu"))
    path.write_text('{"version": 2}')
    with pytest.raises(onnxopt.InputError, match="Upgrade"):
        load_choices(path, pipeline.Plan())


def test_damaged_choices_open_or_say_why_not(tmp_path):
    rng, path, refused = random.Random(0), tmp_path / "c.json", 0
    for _ in range(300):
        junk = rng.choice([None, 1, -1, "x", [], [1], [[]], {}, {"n": "x"}, [["n", 1]], 1.5])
        text = json.dumps({**VERSION_1, rng.choice(list(VERSION_1)): junk})
        path.write_text(text[: rng.choice([len(text), rng.randrange(len(text))])])
        try:
            assert load_choices(path, pipeline.Plan()).target == "tensorrt"
        except onnxopt.InputError:
            refused += 1
    assert refused > 200
