"""The ledger follows edits, and each processor gets its own forms."""

import numpy as np
import pytest

import onnxopt
from onnxopt import graph
from onnxopt.analysis.cost.processors import PORTABLE
from onnxopt.passes.engine import Engine
from onnxopt.passes.rules import Phase, Rewriter
from onnxopt.pipeline import Plan
from onnxopt.pipeline.catalog import passes_of
from onnxopt.runtime.ort import evaluate
from onnxopt.targets import TARGETS
from tests.examples import MODELS
from tests.passes.programs import program
from tests.support import ops


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", ["attention", "conv_block", "lstm_cell"])
def test_the_gains_add_up_to_the_fall_in_a_fresh_estimate(name, target):
    rw = Rewriter(graph.load(MODELS / f"{name}.onnx"), evaluate, Plan(target).destination, {})
    judged = [p for p in passes_of(type(rw.target)) if p.cost_guarded]
    engine = Engine(rw, judged)
    engine.run([p for p in passes_of(type(rw.target)) if p.phase is Phase.CLEANUP])
    before = rw.ledger().total
    engine.run(judged)
    assert sum(engine.outcome.gains.values(), rw.ledger().total) == before


@pytest.mark.parametrize(
    ("found", "kind"),
    [(["X86_V3", "X86_V4"], "avx512"), (["AVX2", "AVX512F"], "avx512"), (["AVX2"], "avx2"), (["ASIMDHP"], "other")],
)
def test_only_the_cpu_target_looks_at_the_machine(monkeypatch, found, kind):
    monkeypatch.setattr(np, "show_config", lambda mode: {"SIMD Extensions": {"found": found}})
    assert {t: Plan.of(t).processor for t in TARGETS} == dict.fromkeys(TARGETS, PORTABLE) | {"ort-cpu": kind}


@pytest.mark.parametrize(("processor", "convs"), [("avx512", 2), ("avx2", 0), ("other", 0)])
def test_products_become_convolutions_only_where_those_are_faster(processor, convs):
    model = program("x[1,128,384]: MatMul(Relu(MatMul(x, V[384,1536])), W[1536,384])")
    result = onnxopt.optimize(model, target="ort-cpu", processor=processor, verify=False)
    assert (result.processor, ops(result.model)["Conv"]) == (processor, convs)


def test_an_unknown_processor_is_refused():
    with pytest.raises(onnxopt.InputError, match="Did you mean 'avx2'"):
        onnxopt.optimize(program("x[1]: Relu(x)"), processor="avx")
