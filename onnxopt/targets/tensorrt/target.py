"""The passes, cost model and precisions of this target."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from onnxopt.analysis.cost import CostModel
from onnxopt.analysis.example_sizes import ExampleSizes
from onnxopt.analysis.shapes import Shapes
from onnxopt.graph import Model, Value
from onnxopt.passes.rules import Pass, Phase
from onnxopt.targets.ort_cpu.limits import cpu_gaps
from onnxopt.targets.target import Target
from onnxopt.targets.tensorrt import attention, cost, legalize
from onnxopt.targets.tensorrt.limits.blockers import Blocker, find_blockers
from onnxopt.targets.tensorrt.limits.table import tensorrt_gaps

if TYPE_CHECKING:
    from onnxopt.precision.quantization.forms import Quantizer


class TensorRt(Target):
    name = "tensorrt"
    cost_model = CostModel(gpu=cost.Pricer)
    runtimes = (cpu_gaps, tensorrt_gaps)  # every model is verified on the CPU
    nests_recurrences = False
    broadcasts_in_attention = False
    precisions = ("fp32", "fp16", "bf16", "int8", "fp8", "int4")
    backends = ("tensorrt",)
    measures = compiles = True
    corrective_passes = ("trt-vectors", "trt-int8", "trt-quantized")
    passes = (
        *legalize.PASSES,
        Pass(
            "pad-heads",
            (attention.pad_heads,),
            summary="Pad attention heads to a multiple of 8 in the weights, not in copies",
            phase=Phase.FOLD,
            optional=True,
        ),
        Pass(
            "pair-queries",
            (attention.pair_queries,),
            summary="Give an attention of one head a second, so that TensorRT fuses it",
            phase=Phase.FOLD,
            optional=True,
        ),
        Pass(
            "split-heads",
            (attention.transpose_before_split,),
            summary="Transpose a merged projection before its Split, so that one copy makes all heads",
            phase=Phase.MERGE,
            optional=True,
        ),
        Pass(
            "sequence-first",
            (attention.sequence_first,),
            summary="Order a batch's tokens as the attention kernel reads them, through all blocks",
            phase=Phase.FOLD,
            optional=True,
        ),
    )

    @staticmethod
    def blockers(model: Model) -> tuple[Blocker, ...]:
        Shapes(model)
        return tuple(replace(blocker, site=None) for blocker in find_blockers(model, rtx=False))

    @staticmethod
    def quantizer() -> type[Quantizer]:
        from onnxopt.targets.tensorrt.quantized import TensorRtQuantizer

        return TensorRtQuantizer

    def merges_rows(self, x: Value, sizes: ExampleSizes) -> bool:
        return cost.epilogue(x, sizes) is not cost.Place.EPILOGUE


TARGET = TensorRt
