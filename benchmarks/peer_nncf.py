#!/usr/bin/env python3
"""NNCF's quantization with accuracy control, as a peer for lossy.py. It is held to lossy.py's own thresholds.

Usage: peer_nncf.py IN OUT SAMPLE_FOLDER
"""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable
from pathlib import Path

os.environ["NNCF_CI"] = "1"  # it then sends no telemetry

import nncf
import numpy as np
import onnx
from lossy import THRESHOLDS, Reference
from ort_probe import Feed, ort

MAX_DROP = 0.01
RANKING_SAMPLES = 4
NO_SMOOTHING = nncf.AdvancedSmoothQuantParameters(matmul=-1)
"""With its SmoothQuant, minilm starts from a cosine of 0.59 and not 0.93, and accuracy control cannot undo that."""


def load(model: onnx.ModelProto) -> ort.InferenceSession:
    return ort.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])


def main(source: Path, target: Path, folder: Path) -> None:
    samples = [dict(np.load(file)) for file in sorted(folder.glob("*.npz"))]
    model = onnx.load(source)
    original = load(model)
    centres = Reference(original, samples).centres

    def metric(candidate: onnx.ModelProto, some: Iterable[Feed]) -> float:
        """It falls by MAX_DROP where the worst figure reaches its threshold."""
        reference = Reference(original, list(some))
        reference.centres = centres
        figures = reference.quality(load(candidate))
        return 1 - MAX_DROP * max((1 - value) / (1 - THRESHOLDS[name]) for name, value in figures.items())

    ops = [node.op_type for node in model.graph.node]
    is_transformer = ops.count("MatMul") > ops.count("Conv")
    result = nncf.quantize_with_accuracy_control(
        model,
        nncf.Dataset(samples),
        nncf.Dataset(samples),
        metric,
        max_drop=MAX_DROP,
        model_type=nncf.ModelType.TRANSFORMER if is_transformer else None,
        subset_size=len(samples),
        advanced_quantization_parameters=nncf.AdvancedQuantizationParameters(smooth_quant_alphas=NO_SMOOTHING),
        advanced_accuracy_restorer_parameters=nncf.AdvancedAccuracyRestorerParameters(
            ranking_subset_size=RANKING_SAMPLES
        ),
    )
    onnx.save(result, target)


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    main(*map(Path, sys.argv[1:]))
