"""The input sizes that an engine accepts."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

RENAMED_INPUT = "__"
"""What TensorRT's parser puts before the name of an input that is also an output."""


def name_in_model(name: str, outputs: Collection[str]) -> str:
    """The model's name for an input of a network or an engine that has these outputs."""
    plain = name.removeprefix(RENAMED_INPUT)
    return plain if plain in outputs else name


class Span(NamedTuple):
    """The least, the typical and the greatest of a shape or of a shape tensor's elements."""

    min: tuple[int, ...]
    opt: tuple[int, ...]
    max: tuple[int, ...]

    def covers(self, sizes: Sequence[int]) -> bool:
        bounds = zip(self.min, sizes, self.max, strict=False)
        return len(sizes) == len(self.min) and all(least <= size <= most for least, size, most in bounds)


@dataclass(frozen=True)
class Profile:
    """What an engine accepts, by input name. TensorRT decides which inputs are shape tensors and need `values`."""

    shapes: Mapping[str, Span]
    values: Mapping[str, Span] = field(default_factory=dict)

    def mismatch(self, shapes: Mapping[str, Sequence[int]], values: Mapping[str, Sequence[int]]) -> str | None:
        """A description of the first input that it does not accept, if there is one."""
        for what, given, spans in (("shape", shapes, self.shapes), ("elements", values, self.values)):
            for name, sizes in given.items():
                if not (span := spans[name]).covers(sizes):
                    return f"the {what} {list(sizes)} for {name!r}, only from {list(span.min)} to {list(span.max)}"
        return None
