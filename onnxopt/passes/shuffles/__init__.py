"""Removing transposes and reshapes: chains take their normal form, and regions the layout that copies least."""

from onnxopt.passes.rules import Pass
from onnxopt.passes.shuffles.chains import merge_chain, merge_shared_chain
from onnxopt.passes.shuffles.einsum import einsum_as_matmul
from onnxopt.passes.shuffles.regions import move_shuffle

CHAINS = Pass("shuffle-chains", (merge_chain,))
SHUFFLES = Pass("shuffles", (merge_shared_chain, move_shuffle), judged=True)
EINSUM = Pass("einsum", (einsum_as_matmul,), judged=True)
