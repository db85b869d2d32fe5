"""Without a GPU, the runner meets mocks that have the real libraries' signatures. With one, it meets the libraries."""

import types
from unittest import mock

import numpy as np
import pytest

import onnxopt
from onnxopt.errors import BackendUnavailableError
from onnxopt.runtime.ort import OrtRunner
from onnxopt.runtime.runner import RunError
from onnxopt.runtime.tensorrt import runner
from onnxopt.runtime.tensorrt.edition import Edition
from tests.tensorrt_support import ATTENTION, DENSE, needs_gpu, needs_no_gpu, needs_rtx, saved

FEED = {"x": np.random.default_rng(0).standard_normal((2, 8)).astype("f")}
RESULTS = {
    "cudaEventCreate": ("event",),
    "cudaEventRecord": (),
    "cudaEventSynchronize": (),
    "cudaEventElapsedTime": (2.0,),
    "cudaEventDestroy": (),
    "cudaStreamBeginCapture": (),
    "cudaStreamEndCapture": ("graph",),
    "cudaGraphInstantiate": ("executable",),
    "cudaGraphDestroy": (),
    "cudaGraphLaunch": (),
    "cudaGraphExecDestroy": (),
}


@pytest.fixture
def gpu(monkeypatch, tmp_path):
    monkeypatch.setenv("POLYGRAPHY_USE_TENSORRT_RTX", "1")
    trt, api = pytest.importorskip("tensorrt_rtx"), pytest.importorskip("cuda.bindings.runtime")
    backend, calls = pytest.importorskip("polygraphy.backend.trt"), []
    from polygraphy.common import TensorMetadata
    from polygraphy.datatype import DataType

    def checked(name):
        signature = mock.inspect.signature(getattr(api, name))

        def function(*args):
            signature.bind(*args)
            calls.append(name)
            return api.cudaError_t.cudaSuccess, *RESULTS[name]

        return function

    for name in RESULTS:
        monkeypatch.setattr(api, name, checked(name))
    monkeypatch.setattr(backend, "TrtRunner", polygraphy := mock.create_autospec(backend.TrtRunner))
    inner = polygraphy.return_value
    inner.context, inner.stream = mock.Mock(spec=trt.IExecutionContext), types.SimpleNamespace(ptr=7)
    inner.is_active, inner.infer.return_value = True, {"y": np.ones(2)}
    inner.context.execute_async_v3.side_effect = lambda stream: calls.append("enqueue") or True
    inner.get_input_metadata.return_value = TensorMetadata().add("x", DataType.FLOAT32, (2, 8))
    monkeypatch.setattr(trt, "Runtime", mock.Mock(return_value=mock.Mock(spec=trt.Runtime)))
    monkeypatch.setattr(runner, "load_plugins", lambda *args: None)
    monkeypatch.setattr(runner, "require_gpu", lambda: Edition("tensorrt_rtx", "1.7"))
    (engine := tmp_path / "engine").write_bytes(b"plan")
    return types.SimpleNamespace(engine=engine, calls=calls, inner=inner)


def test_events_enclose_nothing_but_the_run(gpu):
    with runner.EngineRunner(gpu.engine) as engine:
        outputs = engine.run({**FEED, "default": np.ones(1)})
        assert not np.shares_memory(outputs["y"], gpu.inner.infer.return_value["y"])
        assert list(gpu.inner.infer.call_args.args[0]) == ["x"]
        assert engine.timer(FEED)().compute == 0.002
    timed = ["cudaEventRecord", "enqueue", "cudaEventRecord", "cudaEventSynchronize", "cudaEventElapsedTime"]
    assert gpu.calls == ["cudaEventCreate"] * 2 + timed + ["cudaEventDestroy"] * 2
    gpu.inner.deactivate.assert_called_once()


def test_a_graph_is_captured_once_for_each_feed(gpu):
    with runner.EngineRunner(gpu.engine, cuda_graph=True) as engine:
        for _ in range(2):
            timer = engine.timer(FEED)
            timer(), timer(), timer()
    names = ["enqueue", "cudaStreamBeginCapture", "cudaGraphLaunch", "cudaGraphExecDestroy"]
    assert [gpu.calls.count(name) for name in names] == [2, 2, 6, 2]


def test_a_failed_capture_is_ended_and_explained(gpu):
    gpu.inner.context.execute_async_v3.side_effect = lambda stream: False
    with runner.EngineRunner(gpu.engine, cuda_graph=True) as engine, pytest.raises(RunError, match="--cuda-graph"):
        engine.timer(FEED)()
    assert "cudaStreamEndCapture" in gpu.calls


def test_layer_times_are_averaged(gpu):
    def infer(feed, check_inputs):
        for layer, milliseconds in (("small", 1), ("large", 4)):
            gpu.inner.context.profiler.report_layer_time(layer, milliseconds)
        return {}

    with runner.EngineRunner(gpu.engine) as engine:
        gpu.inner.infer.side_effect = infer
        assert engine.profile(FEED, 2) == [("large", "", pytest.approx(0.004)), ("small", "", pytest.approx(0.001))]


@needs_rtx
@needs_no_gpu
def test_without_a_gpu_it_says_what_still_works(tmp_path):
    with pytest.raises(BackendUnavailableError, match=r"no NVIDIA GPU.*'onnxopt build' still works"):
        runner.EngineRunner(tmp_path / "engine")


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("cuda_graph", [False, True])
def test_an_engine_computes_what_the_model_does(tmp_path, cuda_graph):
    path, options = saved(tmp_path, DENSE), onnxopt.EngineOptions(tf32=False)
    assert onnxopt.build(path, tmp_path / "engine", dims={"N": (1, 2, 4)}, engine_options=options).kernels
    with runner.EngineRunner(tmp_path / "engine", cuda_graph=cuda_graph) as engine, OrtRunner(path) as reference:
        for feed in (FEED, {"x": np.tile(FEED["x"], (2, 1))}):
            np.testing.assert_allclose(engine.run(feed)["y"], reference.run(feed)["y"], atol=1e-5)
            assert engine.timer(feed)().compute > 0


@pytest.mark.gpu
@needs_gpu
def test_bench_times_and_compares_an_fp16_engine(tmp_path):
    result = onnxopt.bench(saved(tmp_path, ATTENTION), backends=["tensorrt"], precision="fp16", profile=True, seconds=1)
    assert all(row.agrees and row.latency.compute_ms and row.layers for row in result.rows)
