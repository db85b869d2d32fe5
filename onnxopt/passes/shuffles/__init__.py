"""Removing transposes and reshapes: chains take their normal form, and regions the layout that copies least."""

from onnxopt.passes.rules import Pass
from onnxopt.passes.shuffles.chains import implied_by_broadcast, merge_across_unary, merge_chain, merge_shared_chain
from onnxopt.passes.shuffles.einsum import einsum_as_matmul, outer_product
from onnxopt.passes.shuffles.regions import move_shuffle

CHAINS = Pass("shuffle-chains", (merge_chain, implied_by_broadcast))
SHUFFLES = Pass("shuffles", (merge_shared_chain, move_shuffle, merge_across_unary, outer_product), judged=True)
EINSUM = Pass("einsum", (einsum_as_matmul,), judged=True)
