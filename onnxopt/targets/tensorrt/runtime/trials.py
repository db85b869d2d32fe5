"""Builds whose only purpose is to learn whether a model builds. They share one child process, and keep no engine."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeAlias

from onnxopt.runtime.isolation import Child
from onnxopt.runtime.settings import EngineOptions
from onnxopt.targets.tensorrt.runtime import builder
from onnxopt.targets.tensorrt.runtime.builder import Built, Order, Shapes, Variant
from onnxopt.targets.tensorrt.runtime.edition import find_edition
from onnxopt.targets.tensorrt.runtime.engines import capability_for
from onnxopt.targets.tensorrt.runtime.options import Profile

Trial: TypeAlias = Callable[[Path, Sequence[Profile], Sequence[Shapes]], Built]
"""trial(model, profiles, examples) raises RunError if TensorRT refuses the model, crashes or hangs."""


@contextlib.contextmanager
def trials(options: EngineOptions) -> Iterator[Trial]:
    edition = find_edition(options.device)
    variant = Variant(capability_for(edition, options) if edition.rtx else None, options.detailed)

    def trial(model: Path, profiles: Sequence[Profile], examples: Sequence[Shapes]) -> Built:
        order = Order(edition, model, profiles, options, variant, variant, examples)
        return child.call(builder.build, order, Path(os.devnull))

    with Child("TensorRT's builder", timeout=options.timeout_s) as child:
        yield trial
