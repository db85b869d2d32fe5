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
    "inline": Entry("Replace calls of local functions by their bodies"),
    "branches": Entry("Replace an If by the only branch that it can take"),
    "noop": Entry("Remove nodes that change nothing, and merge chains of Cast and Slice"),
    "shapes": Entry("Fold shape arithmetic, or reduce it to its least form"),
    "fold": Entry("Compute constants ahead of time, unless the file would grow"),
    "dedupe": Entry("Store equal weights once"),
    "cse": Entry("Compute equal results once"),
    "dce": Entry("Remove nodes and weights that nothing reads"),
    # Legalization for TensorRT
    "trt-branches": Entry("For TensorRT: give an If's branches one rank, and unroll short recurrences in them"),
    "trt-masks": Entry("For TensorRT: turn masked assignment through NonZero into Where"),
    "trt-quantized": Entry("For TensorRT: compute dynamic and asymmetric quantization in floats"),
    "trt-integers": Entry("For TensorRT: compute in wider integers than uint8, int16, uint16 and uint32"),
    "trt-fills": Entry("For TensorRT: use a number for a filled tensor, and move it into a 1-D Conv's bias"),
    # Spellings
    # Shuffles
    # Chunks
    # Linear operators
}
