"""Canonicalization. These passes need no cost model, because none can make a model slower."""

from onnxopt.passes.cleanup import (
    branches,
    dead,
    duplicates,
    fold,
    inline,
    noop,
    sequences,
    shapes,
    slices,
    stored_shapes,
)
from onnxopt.passes.rules import Pass, Phase

PASSES = (
    Pass(
        "inline",
        bulk=inline.inline,
        summary="Replace calls of local functions by their bodies",
        phase=Phase.CLEANUP,
    ),
    Pass(
        "branches",
        (branches.take_branch,),
        summary="Replace an If by the only branch that it can take",
        phase=Phase.CLEANUP,
    ),
    Pass(
        "noop",
        (
            noop.single,
            noop.inference_dropout,
            noop.neutral_operand,
            noop.decided_where,
            noop.involution,
            noop.plain_cast,
            noop.whole,
            noop.empty_parts,
            slices.merge_slices,
            slices.gather_on_first_axis,
            sequences.split_instead,
            sequences.index_construct,
        ),
        summary="Remove nodes that change nothing, and merge chains of Cast and Slice",
        phase=Phase.CLEANUP,
    ),
    Pass(
        "shapes",
        (
            shapes.fold_known,
            shapes.constant_reshape,
            shapes.constant_expand,
            shapes.constant_end,
            shapes.least_arithmetic,
        ),
        summary="Fold shape arithmetic, or compute it with the fewest nodes",
        phase=Phase.CLEANUP,
    ),
    Pass(
        "fold",
        (fold.fold,),
        bulk=fold.lift_constants,
        summary="Compute constants ahead of time, unless the file would grow",
        phase=Phase.CLEANUP,
    ),
    Pass(
        "dedupe",
        bulk=duplicates.share_weights,
        summary="Store equal weights once",
        phase=Phase.CLEANUP,
    ),
    Pass(
        "cse",
        (duplicates.share_node,),
        summary="Compute equal results once",
        phase=Phase.CLEANUP,
    ),
    Pass(
        "dce",
        bulk=dead.remove_dead,
        summary="Remove nodes and weights that nothing reads",
        phase=Phase.CLEANUP,
    ),
    Pass(
        "annotate",
        bulk=stored_shapes.annotate,
        summary="Drop stored shapes that are not true, and store those that Convs need to fuse",
        phase=Phase.FINISH,
    ),
)
