"""Removing transposes and reshapes: chains take their normal form, and regions the layout that copies least."""

from onnxopt.passes.rules import Pass
from onnxopt.passes.shuffles import chains, einsum, regions

CHAINS = Pass("shuffle-chains", (chains.merge_chain, chains.implied_unless_product))
SHUFFLES = Pass(
    "shuffles",
    (
        chains.merge_shared_chain,
        regions.move_shuffle,
        chains.merge_across_unary,
        chains.implied_by_broadcast,
        chains.rank_from_constant,
        einsum.outer_product,
        einsum.rows_as_matrix,
    ),
    judged=True,
)
EINSUM = Pass("einsum", (einsum.einsum_as_matmul,), judged=True)
