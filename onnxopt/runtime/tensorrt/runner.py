"""Runs an engine through Polygraphy, and adds only the timing by CUDA events."""

from __future__ import annotations

import collections
import os
import time
from pathlib import Path
from typing import Any

import numpy as np

from onnxopt.errors import BackendUnavailableError
from onnxopt.runtime.runner import Feed, Lap, Outputs, RunError, Runner
from onnxopt.runtime.tensorrt.builder import gist, load_plugins, recorder
from onnxopt.runtime.tensorrt.edition import Edition, find_edition, find_gpu


def require_gpu() -> Edition:
    """The edition that runs engines here."""
    edition = find_edition()
    if isinstance(problem := find_gpu(), str):
        raise BackendUnavailableError(
            f"{edition} cannot run engines here: {problem}. 'onnxopt build' still works, and counts their kernels."
        )
    return edition


def _cuda(function: Any, *args: Any) -> Any:
    status, *results = function(*args)
    if status:
        raise RunError(f"{function.__name__} failed with {status.name}.")
    return results[0] if results else None


class EngineRunner(Runner):
    """An engine on the first GPU. With `cuda_graph`, the compute time is that of launching one captured graph."""

    def __init__(self, engine: Path, *, cuda_graph: bool = False, plugins: tuple[Path, ...] = ()) -> None:
        edition = require_gpu()
        os.environ["POLYGRAPHY_USE_TENSORRT_RTX"] = str(int(edition.rtx))
        try:
            from cuda.bindings import runtime
            from polygraphy.backend.trt import TrtRunner
        except ImportError as error:
            raise BackendUnavailableError("Running an engine needs Polygraphy: pip install polygraphy.") from error
        self._trt, self._api, self._wants_graph = edition.load(), runtime, cuda_graph
        self._logger = recorder(self._trt)
        load_plugins(self._trt, self._logger, plugins)
        self._runtime = self._trt.Runtime(self._logger)
        if (loaded := self._runtime.deserialize_cuda_engine(engine.read_bytes())) is None:
            raise RunError(f"{edition} cannot load the engine: {gist(' '.join(self._logger.errors))}")
        self._runner = TrtRunner(loaded)
        self._runner.activate()
        inputs = self._runner.get_input_metadata(use_numpy_dtypes=False)
        self._dtypes = {name: meta.dtype.numpy() for name, meta in inputs.items()}
        self._events = [_cuda(runtime.cudaEventCreate) for _ in range(2)]
        self._bound: dict[str, Any] = {}
        """The last feed. It must stay alive, because TensorRT reads shape tensors from the host's memory."""
        self._graph: Any = None
        self._graph_feed: Feed | None = None

    def _infer(self, feed: Feed) -> Any:
        self._bound = {name: np.asarray(feed[name], dtype) for name, dtype in self._dtypes.items()}
        if feed is not self._graph_feed:  # other sizes may move the buffers that the graph points to
            self._drop_graph()
        try:
            return self._runner.infer(self._bound, check_inputs=False)
        except Exception as error:
            raise RunError(gist(" ".join([str(error), *self._logger.errors[-1:]]))) from error

    def execute(self, feed: Feed) -> Outputs:
        return {name: np.array(output) for name, output in self._infer(feed).items()}  # Polygraphy reuses its buffers

    def _enqueue(self) -> None:
        if not self._runner.context.execute_async_v3(self._runner.stream.ptr):
            raise RunError(f"TensorRT cannot run the engine: {gist(' '.join(self._logger.errors[-1:]))}")

    def _capture(self) -> Any:
        api, stream = self._api, self._runner.stream.ptr
        _cuda(api.cudaStreamBeginCapture, stream, api.cudaStreamCaptureMode.cudaStreamCaptureModeThreadLocal)
        enqueued = self._runner.context.execute_async_v3(stream)
        status, graph = api.cudaStreamEndCapture(stream)
        if status or not enqueued:
            raise RunError("This engine cannot be captured as a CUDA graph. Time it without --cuda-graph.")
        executable = _cuda(api.cudaGraphInstantiate, graph, 0)
        _cuda(api.cudaGraphDestroy, graph)
        return executable

    def lap(self, feed: Feed) -> Lap:
        """One run with its transfers by the host's clock, then one on the buffers that it left between two events."""
        api, stream, (before, after) = self._api, self._runner.stream.ptr, self._events
        start = time.perf_counter()
        self._infer(feed)
        latency = time.perf_counter() - start
        if self._wants_graph and self._graph is None:
            self._graph, self._graph_feed = self._capture(), feed
        _cuda(api.cudaEventRecord, before, stream)
        if self._graph is None:
            self._enqueue()
        else:
            _cuda(api.cudaGraphLaunch, self._graph, stream)
        _cuda(api.cudaEventRecord, after, stream)
        _cuda(api.cudaEventSynchronize, after)
        return Lap(latency, _cuda(api.cudaEventElapsedTime, before, after) / 1e3)

    def profile(self, feed: Feed, runs: int = 5) -> list[tuple[str, str, float]]:
        """Each layer's name, an empty operator and its seconds per run, costliest first. Later runs are slower."""
        seconds: dict[str, float] = collections.defaultdict(float)

        class Profiler(self._trt.IProfiler):  # type: ignore[misc, name-defined]
            def report_layer_time(self, layer: str, milliseconds: float) -> None:
                seconds[layer] += milliseconds / runs / 1e3

        self.run(feed)
        self._runner.context.profiler = self._profiler = Profiler()
        for _ in range(runs):
            self.run(feed)
        return sorted(((layer, "", total) for layer, total in seconds.items()), key=lambda layer: -layer[2])

    def _drop_graph(self) -> None:
        if self._graph is not None:
            _cuda(self._api.cudaGraphExecDestroy, self._graph)
        self._graph = self._graph_feed = None

    def close(self) -> None:
        self._drop_graph()
        while self._events:
            _cuda(self._api.cudaEventDestroy, self._events.pop())
        if self._runner.is_active:
            self._runner.deactivate()
