"""What a build is asked for."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from onnxopt.errors import InputError


class Span(NamedTuple):
    """The least, the typical and the greatest of a shape or of a shape tensor's elements."""

    min: tuple[int, ...]
    opt: tuple[int, ...]
    max: tuple[int, ...]


@dataclass(frozen=True)
class Profile:
    """What an engine accepts, by input name. TensorRT decides which inputs are shape tensors and need `values`."""

    shapes: Mapping[str, Span]
    values: Mapping[str, Span] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    """Settings of TensorRT's builder. None leaves TensorRT's own default."""

    workspace_mb: int | None = None
    optimization_level: int | None = None
    tf32: bool = True
    compute_capability: int | None = None
    """Such as 89. By default the GPU's, or 89 with no GPU. Only RTX can build for another GPU than the one present."""
    plugins: tuple[Path, ...] = ()
    timing_cache: Path | None = None
    cache: bool = True
    """Whether to reuse an engine that was built before, and keep this one."""
    timeout_s: float = 3600

    def __post_init__(self) -> None:
        if self.workspace_mb is not None and not 0 <= self.workspace_mb < 1 << 40:
            raise InputError(f"The workspace limit is {self.workspace_mb} MB. Give a size from 0 up.")
        if self.optimization_level not in (None, *range(6)):
            raise InputError(f"The optimization level is {self.optimization_level}. Give one from 0 to 5.")
        if not self.timeout_s > 0:
            raise InputError(f"The time limit is {self.timeout_s} s. Give a positive one.")
        for plugin in self.plugins:
            if not Path(plugin).is_file():
                raise InputError(f"The plugin library {plugin} does not exist. Check the path.")
