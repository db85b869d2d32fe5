"""ONNX Runtime's CUDA provider as a stage, on the same terms as an engine: our stream, our buffers, a CUDA graph."""

from __future__ import annotations

import contextlib
import functools
import io
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from onnx import helper

from onnxopt.errors import BackendUnavailableError
from onnxopt.runtime import ort
from onnxopt.runtime.gpu.runner import HostStage, Stage
from onnxopt.runtime.gpu.stream import Stopwatch
from onnxopt.runtime.gpu.values import Buffer, StreamBuffers
from onnxopt.runtime.ort import OrtRunner
from onnxopt.runtime.runner import LayerTime, RunError

BLOCKING_LAUNCHES = {"CUDA_LAUNCH_BLOCKING": "1"}
"""The environment for a profile. ONNX Runtime times each node on the host, which otherwise sees only its launch."""
_NO_GRAPH = -1
_REMEDY = "'onnxopt doctor' says how to repair it."


def require_cuda(probe: bytes, device: int) -> None:
    """Raise BackendUnavailableError, with the cause, unless this small model loads on the GPU."""
    library = ort.library()
    if ort.CUDA not in library.get_available_providers():
        raise BackendUnavailableError(f"The installed ONNX Runtime has no CUDA provider. {_REMEDY}")
    missing = preload_libraries()
    try:
        OrtRunner(probe, cuda={"device_id": str(device)}).close()
    except RunError as error:
        raise BackendUnavailableError(
            f"ONNX Runtime cannot use CUDA here: {(missing or str(error)).rstrip('.')}. {_REMEDY}"
        ) from error


@functools.cache
def preload_libraries() -> str:
    """Load the CUDA and cuDNN libraries that pip installed, which the provider would miss. Returns a failure."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        ort.library().preload_dlls()
    return next((line for line in printed.getvalue().splitlines() if line.startswith("Failed to load")), "")


def cuda_stage(
    buffers: StreamBuffers,
    *,
    model: Path,
    device: int,
    tf32: bool,
    cuda_graph: bool,
    threads: int,
    custom_op_libs: Sequence[Path],
) -> Stage:
    def load(graph: bool) -> OrtRunner:
        settings = {
            "device_id": device,
            "use_tf32": tf32,
            "enable_cuda_graph": graph,
            "user_compute_stream": buffers.stream.handle,
        }
        cuda = {name: str(int(value)) for name, value in settings.items()}
        return OrtRunner(model, threads=threads, cuda=cuda, custom_op_libs=custom_op_libs)

    preload_libraries()
    stage = SessionStage(buffers, load, device, cuda_graph)
    if all(map(_is_bindable, (*stage.runner.inputs.values(), *stage.runner.outputs.values()))):
        return stage
    stage.close()
    note = "Strings and sequences cannot stay on the GPU, so transfers count as compute."
    return HostStage(buffers, load(False), [note])


class SessionStage(Stage):
    def __init__(
        self, buffers: StreamBuffers, load: Callable[[bool], OrtRunner], device: int, cuda_graph: bool
    ) -> None:
        self._buffers, self._load, self._device = buffers, load, device
        self._stopwatch = Stopwatch(buffers.stream)
        self._graph_ids = itertools.count()
        self._bound_for: object = None
        self._results: dict[str, tuple[np.dtype[Any], Sequence[int]]] = {}
        self._launch: Callable[[], object] | None = None
        self.captured = cuda_graph
        try:
            self.runner = load(cuda_graph)
        except RunError as error:  # a graph needs every node on the GPU, and no control flow
            self._do_without_graph(error)
        self.outputs = list(self.runner.outputs)

    def _do_without_graph(self, error: RunError) -> None:
        if not self.captured:
            raise error
        self.captured, self.notes = False, [f"It runs without a CUDA graph: {error}"]
        self.runner = self._load(False)

    def _inputs(self) -> dict[str, Buffer]:
        return {name: self._buffers.input(name) for name in self.runner.inputs if name in self._buffers}

    def enqueue(self) -> None:
        inputs = self._inputs()
        placement = self._buffers.feeds_loaded, [(buffer.shape, buffer.device_address()) for buffer in inputs.values()]
        if placement != self._bound_for:
            self._bound_for = None
            self._bind(inputs)
            self._bound_for = placement
        for name, (dtype, shape) in self._results.items():
            self._buffers.output(name).expect(dtype, shape)
        assert self._launch
        with _as_run_error():
            self._stopwatch.around(self._launch)

    def _bind(self, inputs: Mapping[str, Buffer]) -> None:
        """Learn the outputs' shapes from a run in which ONNX Runtime allocates them, and then give it our buffers."""
        # Binding copies an input that a node reads on the host, such as a shape, and does not wait for our stream.
        self._buffers.stream.synchronize()
        with _as_run_error():
            binding = self._binding(inputs)
            for name in self.outputs:
                binding.bind_output(name, "cuda", self._device)
            self._launcher(binding, _NO_GRAPH)()
            self._buffers.stream.synchronize()
            self._results = {
                name: (helper.tensor_dtype_to_np_dtype(value.element_type()), value.shape())
                for name, value in zip(self.outputs, binding.get_outputs(), strict=True)
                if name not in inputs
            }
        try:
            self._capture(inputs)
        except RunError as error:
            self._buffers.stream.abandon_capture()
            self._do_without_graph(error)
            self._capture(inputs)

    def _capture(self, inputs: Mapping[str, Buffer]) -> None:
        """The first run with a new number makes a CUDA graph, if the session uses them."""
        with _as_run_error():
            binding = self._binding(inputs)
            for name, (dtype, shape) in self._results.items():
                address = self._buffers.output(name).expect(dtype, shape)
                binding.bind_output(name, "cuda", self._device, helper.np_dtype_to_tensor_dtype(dtype), shape, address)
            self._launch = self._launcher(binding, next(self._graph_ids))
            self._launch()

    def _binding(self, inputs: Mapping[str, Buffer]) -> Any:
        binding = self.runner.session.io_binding()
        for name, buffer in inputs.items():
            assert buffer.dtype is not None
            element_type = helper.np_dtype_to_tensor_dtype(buffer.dtype)
            binding.bind_input(name, "cuda", self._device, element_type, buffer.shape, buffer.device_address())
        return binding

    def _launcher(self, binding: Any, graph_id: int) -> Callable[[], object]:
        options = ort.library().RunOptions()
        options.add_run_config_entry("disable_synchronize_execution_providers", "1")
        options.add_run_config_entry("gpu_graph_id", str(graph_id))
        return functools.partial(self.runner.session.run_with_iobinding, binding, options)

    def seconds(self) -> float:
        return self._stopwatch.seconds()

    def profile(self, runs: int) -> list[LayerTime]:
        return self.runner.profile({name: buffer.read() for name, buffer in self._inputs().items()}, runs)

    def close(self) -> None:
        self._launch = None
        self.runner.close()


def _is_bindable(kind: str) -> bool:
    return kind.startswith("tensor(") and kind != "tensor(string)"


@contextlib.contextmanager
def _as_run_error() -> Iterator[None]:
    try:
        yield
    except RunError:
        raise
    except Exception as error:  # the runtime's exceptions share no base class
        raise RunError(ort.gist(error)) from error
