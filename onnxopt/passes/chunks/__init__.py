"""Chunks: Splits made from Slices, cancelled against Concats, and moved to where they cost least."""

from onnxopt.passes.chunks import cancel, hoist, projections, slices
from onnxopt.passes.rules import Pass

SPLITS = Pass(
    "splits",
    (
        slices.slices_as_split,
        cancel.concat_of_parts,
        cancel.restacked_parts,
        cancel.split_of_concat,
        cancel.nested_concat,
        cancel.nested_split,
    ),
)
CHUNKS = Pass("chunks", (hoist.common_operator,), judged=True)
SPLIT_WEIGHTS = Pass("split-weights", (projections.split_into_weights,), judged=True)
CHUNK_HOIST = Pass("chunk-hoist", (hoist.hoist, hoist.hoist_slices), judged=True)
SIBLINGS = Pass("siblings", (projections.merge_siblings,), judged=True)
BATCH_STEPS = Pass("batch-steps", (projections.batch_steps,), judged=True)
