"""Rewrite a model, verify the result, and save it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from onnxopt.data.files import Inputs
from onnxopt.optimizer.job import Job
from onnxopt.optimizer.options import Optimization, Tuner, Verifying
from onnxopt.optimizer.results import OptimizeResult, PassReport
from onnxopt.pipeline import Plan
from onnxopt.precision.request import Request
from onnxopt.runtime.comparison import Tolerance
from onnxopt.runtime.isolation import Progress
from onnxopt.session import Feeding, Session, StrPath
from onnxopt.session.interface import Changes
from onnxopt.session.sources import ModelLike

__all__ = ["OptimizeResult", "PassReport", "optimize"]


def optimize(
    model: ModelLike,
    output: StrPath | None = None,
    *,
    target: str = "portable",
    processor: str | None = None,
    passes: Sequence[str] | None = None,
    skip: Sequence[str] = (),
    plugins: Sequence[str | Callable[[Any], Any]] = (),
    opset: int | None = None,
    inputs: Inputs = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    dims: Mapping[str, int | Sequence[int]] | None = None,
    fix_shapes: bool = False,
    freeze_defaults: bool = False,
    set_inputs: Mapping[str, Any] | None = None,
    outputs: Sequence[str] = (),
    io_layouts: Mapping[str, str | Sequence[int]] | None = None,
    precision: str = "fp32",
    max_error: float | None = None,
    convert_io: bool = False,
    keep: Sequence[str] = (),
    bounds: Mapping[str, float] | None = None,
    kinds: Mapping[str, str] | None = None,
    tune: bool = False,
    budget: float = 300.0,
    choices: StrPath | None = None,
    verify: bool = True,
    recover: bool = True,
    explain: bool | str = False,
    rtol: float | None = None,
    atol: float | None = None,
    custom_op_libs: Sequence[StrPath] = (),
    progress: Progress | None = None,
) -> OptimizeResult:
    """Optimize a path, a ModelProto, an onnx-ir model or a GraphSurgeon graph, which stays as it is.

    The result is saved if `output` is given. Each argument is the flag of that name in `onnxopt optimize`. With
    `recover=False`, a wrong result raises OnnxoptError instead of being redone without the rewrite at fault.
    """
    options = Optimization(
        plan=Plan.of(target, passes, skip, processor),
        plugins=plugins,
        opset=opset,
        precision=Request(precision, max_error, convert_io, keep, bounds or {}, kinds or {}),
        tuner=Tuner(tune, budget, Path(choices) if choices else None),
        measures=processor is None and passes is None and not tune and not choices,
        verifying=Verifying(verify, recover, Tolerance(rtol, atol)),
        explain=explain,
    )
    feeding = Feeding(
        inputs=inputs,
        shapes=shapes,
        dims=dims,
        custom_op_libs=custom_op_libs,
        are_samples=options.precision.is_quantized,
    )
    changes = Changes(freeze_defaults, set_inputs or {}, outputs, io_layouts or {}, fix_shapes)
    with Session(model, feeding, changes, progress) as session:
        return Job(session, options).run(None if output is None else Path(output))
