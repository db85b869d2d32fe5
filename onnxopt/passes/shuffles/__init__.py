"""Removing transposes and reshapes: chains take their canonical form, and regions the layout that copies least."""

from onnxopt.passes.rules import Pass, Phase
from onnxopt.passes.shuffles import chains, einsum, move

PASSES = (
    Pass(
        "shuffle-chains",
        (chains.merge_chain, chains.implied_unless_product),
        summary="Write each chain of reshapes and transposes in its canonical form",
        phase=Phase.CLEANUP,
    ),
    Pass(
        "shuffles",
        (
            chains.merge_shared_chain,
            move.move_shuffle,
            chains.merge_across_unary,
            chains.implied_by_broadcast,
            chains.rank_from_constant,
            einsum.outer_product,
            einsum.rows_as_matrix,
        ),
        summary="Move reshapes and transposes, region by region, to where they cancel or copy least",
        phase=Phase.LAYOUT,
        optional=True,
        forcible=False,
    ),
    Pass(
        "einsum",
        (einsum.einsum_as_matmul,),
        summary="Turn an Einsum into MatMul where that costs no more",
        phase=Phase.LAYOUT,
        optional=True,
    ),
)
