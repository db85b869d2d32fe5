"""The names of the passes and targets. This imports nothing heavy, so that `--help` is quick."""

from __future__ import annotations

from typing import NamedTuple

TARGETS = ("portable", "tensorrt", "ort-cpu")


class Entry(NamedTuple):
    summary: str
    optional: bool = False
    """Whether it pays depends on the model and the runtime, so tuning may skip it or force it."""
    forced_by_name: bool = False
    """Naming it in `--passes` applies it whatever the cost."""


PASSES: dict[str, Entry] = {
    # Clean-up
    # Legalization for TensorRT
    # Spellings
    # Shuffles
    # Chunks
    # Linear operators
}
