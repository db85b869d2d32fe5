"""The 16-bit floats."""

from __future__ import annotations

from typing import NamedTuple

from onnx import TensorProto

from onnxopt.analysis.availability import Runtime
from onnxopt.targets.ort_cpu.limits import cpu_gaps
from onnxopt.targets.tensorrt.limits.table import tensorrt_gaps


class Format(NamedTuple):
    name: str
    dtype: int
    ceiling: float
    """The largest magnitude that is trusted to fit: half the true limit, to leave room for other inputs."""
    tiny: float
    """The least magnitude that has full precision."""
    whole: int
    """Every integer up to this is exact."""
    runtimes: tuple[Runtime, ...]
    """Where a converted model must go on running. The CPU provider cannot compute in bf16 at all."""

    @property
    def mask(self) -> float:
        """What a mask's huge negative numbers become. It still gives Softmax a zero, and two add up to a number."""
        return -self.ceiling / 2


FORMATS = {
    "fp16": Format("fp16", TensorProto.FLOAT16, 2.0**15, 2.0**-14, 2**11, (cpu_gaps, tensorrt_gaps)),
    "bf16": Format("bf16", TensorProto.BFLOAT16, 2.0**127, 2.0**-126, 2**8, (tensorrt_gaps,)),
}
