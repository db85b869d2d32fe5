#!/usr/bin/env python3
"""Make eight held-out models as people deploy them, to see whether what serves deployed.py's ten is general.

Usage: deployed_held_out.py OUT_DIR [NAME ...]    (in an environment made from exporters.txt)
"""

from __future__ import annotations

import sys
from pathlib import Path

import numpy as np
import onnx
import transformers as hf
from corpus import Feed, FirstOutput, build_all, floats, ints, untrained
from deployed import MINILM, PICTURE_AXES, exported, from_optimum, pictures, then, to_half

SMALL = {"vocab_size": 2000, "hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
STEPS = (1, 1, 200), (1, 1, 0), (2, 8, 256)


def decoding(heads: int, batch: int, new: int, past: int) -> Feed:
    feed = {"input_ids": ints(2000, batch, new), "attention_mask": np.ones((batch, past + new), np.int64)}
    feed["position_ids"] = np.tile(np.arange(past, past + new), (batch, 1))
    cache = (f"past_key_values.{layer}.{part}" for layer in range(2) for part in ("key", "value"))
    return feed | {name: floats(batch, heads, past, 32) for name in cache}


def translating(batch: int, past: int, source: int) -> Feed:
    feed = {
        "encoder_attention_mask": np.ones((batch, source), np.int64),
        "input_ids": ints(2000, batch, 1),
        "encoder_hidden_states": floats(batch, source, 128),
    }
    for layer in range(2):
        for side, length in (("decoder", past), ("encoder", source)):
            names = (f"past_key_values.{layer}.{side}.{part}" for part in ("key", "value"))
            feed |= {name: floats(batch, 4, length, 32) for name in names}
    return feed | {"use_cache_branch": np.array([past > 0])}


def decoder(config: hf.PretrainedConfig, heads: int):
    steps = (decoding(heads, *step) for step in STEPS)
    return from_optimum(
        lambda: untrained(hf.AutoModelForCausalLM.from_config(config)),
        "text-generation-with-past",
        "model.onnx",
        *steps,
    )


def dynamic_int8(path: Path, feeds: list[Feed]) -> None:
    from onnxruntime.quantization import quantize_dynamic

    types = {"DefaultTensorType": onnx.TensorProto.FLOAT}  # which it cannot infer after a fused operator
    quantize_dynamic(path, path, per_channel=True, reduce_range=True, extra_options=types)


def as_operators(path: Path, feeds: list[Feed]) -> None:
    from onnxruntime.quantization import CalibrationDataReader, QuantFormat, QuantType, quantize_static

    class Reader(CalibrationDataReader):
        pending = iter(feeds)

        def get_next(self) -> Feed | None:
            return next(self.pending, None)

    types = {"activation_type": QuantType.QUInt8, "per_channel": True, "reduce_range": True}
    quantize_static(path, path, Reader(), quant_format=QuantFormat.QOperator, **types)


def four_bits(path: Path, feeds: list[Feed]) -> None:
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(str(path), block_size=32)
    quantizer.process()
    quantizer.model.save_model_to_file(str(path))


def fused_as(kind: str):
    def fuse(path: Path, feeds: list[Feed]) -> None:
        from onnxruntime.transformers.optimizer import optimize_model

        optimize_model(str(path), kind, opt_level=2).save_model_to_file(str(path))

    return fuse


def vision(config: hf.PretrainedConfig, axes: dict[int, str], *sizes: tuple[int, int, int]):
    def build() -> FirstOutput:
        return FirstOutput(untrained(hf.AutoModelForImageClassification.from_config(config)), ["pixel_values"])

    return exported(build, {"pixel_values": axes}, *pictures("pixel_values", *sizes))


T5 = hf.T5Config(vocab_size=2000, d_model=128, d_kv=32, d_ff=256, num_layers=2, num_heads=4, decoder_start_token_id=0)
QWEN = hf.Qwen2Config(**SMALL, intermediate_size=256, num_key_value_heads=2)
GPT2 = hf.GPT2Config(vocab_size=2000, n_embd=128, n_layer=2, n_head=4)
BATCHES = (1, 224, 224), (1, 224, 224), (3, 224, 224)
MODELS = {
    "gpt2_kv_int8": then(decoder(GPT2, 4), dynamic_int8),
    "qwen_kv_q4": then(decoder(QWEN, 2), four_bits),
    "qwen_kv_fp16": then(decoder(QWEN, 2), to_half),
    "t5_merged": from_optimum(
        lambda: untrained(hf.T5ForConditionalGeneration(T5)), "text2text-generation-with-past",
        "decoder_model_merged.onnx", translating(1, 20, 64), translating(1, 0, 8), translating(2, 100, 128),
    ),
    "minilm_fused_int8": then(then(MINILM, fused_as("bert")), dynamic_int8),
    "mobilenet_int8": then(vision(hf.MobileNetV2Config(num_labels=10), {0: "batch"}, *BATCHES), as_operators),
    "vit_fused": then(vision(hf.ViTConfig(**SMALL, intermediate_size=512), {0: "batch"}, *BATCHES), fused_as("vit")),
    "segformer_fp16": then(vision(
        hf.SegformerConfig(depths=[1] * 4), PICTURE_AXES, (1, 128, 128), (1, 64, 96), (2, 256, 320)
    ), to_half),
}  # fmt: skip

if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    build_all(MODELS, sys.argv[1:])
