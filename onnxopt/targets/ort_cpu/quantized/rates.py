"""The time of integer kernels, from a processor's rates in fp32."""

from __future__ import annotations

from dataclasses import dataclass

from onnxopt.analysis.cost.processors import Processor
from onnxopt.precision.quantization.products import Size

CALL_NS = 700
_FLOAT_BYTES = 4


@dataclass(frozen=True)
class Rates:
    cpu: Processor

    def passes(self, count: float, elements: float) -> float:
        """Each reads and writes so many floats."""
        return count * (CALL_NS + 2 * _FLOAT_BYTES * elements / self.cpu.bytes_per_ns)

    def product(self, size: Size, bits: int, effort: float = 1) -> float:
        """The arithmetic, and the loading of weights of so many bits."""
        share = 1 if bits == 32 else self.cpu.integer_share
        arithmetic = size.operations / self.cpu.flops_per_ns * share * effort
        return CALL_NS + arithmetic + size.inputs * size.filters * bits / 8 / self.cpu.weight_bytes_per_ns
