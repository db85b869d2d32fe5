"""Kernels, traffic and arithmetic in the CUDA provider.

It launches a kernel for every node, except for reshapes and for the few nodes that ONNX Runtime fuses into a neighbour.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from onnxopt.analysis.cost import Kind, Work
from onnxopt.analysis.cost.model import Launches
from onnxopt.analysis.cost.processors import Processor
from onnxopt.analysis.example_sizes import ExampleSizes
from onnxopt.analysis.patterns import Scaling, is_skip_connection
from onnxopt.graph import Node, NotConstant, UnknownRank, Value
from onnxopt.ops import permutation
from onnxopt.ops.normalization import COMPOSITE, Normalization

# A nominal GPU. Only the ratios matter.
_KERNEL_NS = 5000
_BYTES_PER_NS = 1000
_FLOPS_PER_NS = 50_000
_FUSED_NS = 100  # so that fused work is cheap and not free
_NORM_PARTS = 9  # the kernels of a normalization that has no scale, or is not over the last axes
_NORM_WITHOUT_BIAS = 3  # the centring stays outside SimplifiedLayerNormalization


@dataclass(frozen=True)
class Pricer:
    host: Processor
    sizes: ExampleSizes
    state_of: Callable[[Value], None]

    def price(self, node: Node, work: Work) -> tuple[Launches, None]:
        if work.kind in (Kind.SHAPE, Kind.RESHAPE):
            return Launches(), None
        try:
            kernels = _kernels(node)
        except (NotConstant, UnknownRank, IndexError):
            kernels = 1
        each = _KERNEL_NS + (work.read + work.weights + work.written + 2 * work.moved) / _BYTES_PER_NS
        return Launches(kernels * each + work.flops / _FLOPS_PER_NS or _FUSED_NS), None  # only time counts here

    def stored(self, value: Value) -> None:
        """Every value is held in memory, in its own order."""


def _kernels(node: Node) -> int:
    if node.op == COMPOSITE and (norm := Normalization.of(node)):
        is_matched = norm.is_trailing(node.output.rank) and node.input(1)
        return _NORM_PARTS if not is_matched else 1 if node.input(2) or not norm.centered else _NORM_WITHOUT_BIAS
    return 0 if _joins_a_product(node) or is_skip_connection(node) or _is_fused_bias(node) else 1


def _joins_a_product(node: Node) -> bool:
    """FusedMatMul takes a scale on either side, and operands with their last two axes swapped."""
    reader = node.output.sole_consumer
    feeds_product = reader is not None and reader.op == "MatMul"
    if node.op == "Transpose":
        perm = permutation(node)
        return feeds_product and perm[:-2] == tuple(range(len(perm) - 2))
    if not (scaling := Scaling.of(node)):
        return False
    follows_product = scaling.x.made_by("MatMul") is not None and len(scaling.x.uses) == 1
    return feeds_product or follows_product


def _is_fused_bias(node: Node) -> bool:
    """BiasGelu, FastGelu and SkipLayerNormalization each take a vector that is added just before."""
    reader = node.output.sole_consumer
    if node.op != "Add" or not reader or not any(value.const and value.rank == 1 for value in node.inputs):
        return False
    is_gelu = reader.op == "Gelu" or reader.attrs.get("function") in ("gelu", "gelu_tanh")
    return is_gelu or is_skip_connection(reader)
