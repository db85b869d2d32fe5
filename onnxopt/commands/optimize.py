"""Rewrite a model, verify the result, and save it."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import ParamSpec, Protocol

from onnxopt.optimizer.results import OptimizeResult
from onnxopt.optimizer.run import run
from onnxopt.options import Options, StrPath
from onnxopt.session import Session
from onnxopt.session.interface import Changes
from onnxopt.session.sources import ModelLike

P = ParamSpec("P")


class _Optimize(Protocol[P]):
    def __call__(
        self, model: ModelLike, output: StrPath | None = None, *args: P.args, **kwargs: P.kwargs
    ) -> OptimizeResult: ...


def _taking(make_options: Callable[P, Options]) -> _Optimize[P]:
    """The function, with a keyword argument for each field of the options, as type checkers and `help` see it."""

    def optimize(model: ModelLike, output: StrPath | None = None, *args: P.args, **kwargs: P.kwargs) -> OptimizeResult:
        """Optimize a path, a ModelProto, an onnx-ir model or a GraphSurgeon graph, which stays as it is.

        The result is saved if `output` is given. Each argument is the flag of that name in `onnxopt optimize`. With
        `recover=False`, a wrong result raises OnnxoptError instead of being redone without the rewrite at fault.
        """
        options = make_options(*args, **kwargs)
        with Session(model, options, Changes.of(options), options.progress) as session:
            return run(session, options, None if output is None else Path(output))

    signature = inspect.signature(optimize)
    model, output, *_ = signature.parameters.values()
    keywords = inspect.signature(make_options).parameters.values()
    vars(optimize)["__signature__"] = signature.replace(parameters=[model, output, *keywords])
    optimize.__qualname__ = optimize.__name__
    return optimize


optimize = _taking(Options)
