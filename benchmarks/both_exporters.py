#!/usr/bin/env python3
"""Export ten architectures with both of PyTorch's exporters, to see whether the rules hold beyond the corpus.

Usage: both_exporters.py OUT_DIR [NAME ...]
"""

from __future__ import annotations

import sys

import torch
import transformers as hf
from corpus import Recipe, build_all, floats, from_torch, image, ints, untrained
from torch import nn


def conv(inputs: int, outputs: int, kernel: int = 1, stride: int = 1) -> nn.Module:
    window = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(window, nn.BatchNorm2d(outputs), nn.SiLU())


class CrossStage(nn.Module):
    """Half of the channels go through a bottleneck, and all are joined again."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        half = outputs // 2
        self.enter, self.leave = conv(inputs, outputs), conv(3 * half, outputs)
        self.bottleneck = nn.Sequential(conv(half, half, 3), conv(half, half, 3))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        kept, worked = self.enter(x).chunk(2, 1)
        return self.leave(torch.cat([kept, worked, worked + self.bottleneck(worked)], 1))


class Detector(nn.Module):
    """A one-stage detector: a cross-stage backbone, a top-down neck and a head for each of three scales."""

    def __init__(self) -> None:
        super().__init__()
        widths = [16, 32, 64, 128, 256]
        self.stem = conv(3, 16, 3, 2)
        self.stages = nn.ModuleList(nn.Sequential(conv(w, 2 * w, 3, 2), CrossStage(2 * w, 2 * w)) for w in widths[:-1])
        self.neck = nn.ModuleList(CrossStage(3 * w, w) for w in (128, 64))
        self.heads = nn.ModuleList(nn.Sequential(conv(w, 80, 3), nn.Conv2d(80, 84, 1)) for w in (256, 128, 64))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        levels = [self.stem(x)]
        for stage in self.stages:
            levels.append(stage(levels[-1]))
        features = [levels.pop()]
        for block in self.neck:
            features.append(
                block(torch.cat([nn.functional.interpolate(features[-1], scale_factor=2), levels.pop()], 1))
            )
        boxes, scores = torch.cat([h(f).flatten(2) for h, f in zip(self.heads, features, strict=True)], 2).split(
            [4, 80], 1
        )
        return torch.cat([boxes, scores.sigmoid()], 1)


class UnrolledGRU(nn.Module):
    def __init__(self, width: int = 256) -> None:
        super().__init__()
        self.from_input, self.from_state = nn.Linear(width, 3 * width), nn.Linear(width, 3 * width)

    def forward(self, x: torch.Tensor, h: torch.Tensor) -> torch.Tensor:
        steps = []
        for step in x.unbind(1):
            (xr, xz, xn), (hr, hz, hn) = self.from_input(step).chunk(3, 1), self.from_state(h).chunk(3, 1)
            update, candidate = (xz + hz).sigmoid(), (xn + (xr + hr).sigmoid() * hn).tanh()
            h = (1 - update) * candidate + update * h
            steps.append(h)
        return torch.stack(steps, 1)


def architecture(config: hf.PretrainedConfig, feed: dict, *, dynamo: bool) -> Recipe:
    return from_torch(lambda: untrained(hf.AutoModel.from_config(config)), feed, dynamo=dynamo)


SMALL = {"hidden_size": 384, "num_hidden_layers": 4, "num_attention_heads": 6, "intermediate_size": 1024}
TEXT = {"input_ids": ints(1000, 1, 128)}
DECODER = {**SMALL, "vocab_size": 1000, "use_cache": False}
MODELS: dict[str, Recipe] = {
    "detector": from_torch(lambda: untrained(Detector()), image(320), dynamo=False),
    "resnet18": architecture(
        hf.ResNetConfig(layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512]), image(224), dynamo=True
    ),
    "mobilevit": architecture(hf.MobileViTConfig(), image(256), dynamo=False),
    "mobilenet": architecture(hf.MobileNetV2Config(), image(224), dynamo=True),
    "vit": architecture(hf.ViTConfig(**SMALL), image(224), dynamo=True),
    "llama": architecture(hf.LlamaConfig(**DECODER, num_key_value_heads=2), TEXT, dynamo=True),
    "gpt_neox": architecture(hf.GPTNeoXConfig(**DECODER), TEXT, dynamo=True),
    "t5_encoder": from_torch(
        lambda: untrained(hf.T5EncoderModel(hf.T5Config(vocab_size=1000, num_layers=4))), TEXT, dynamo=False
    ),
    "wav2vec2": architecture(hf.Wav2Vec2Config(**SMALL), {"input_values": floats(1, 32000)}, dynamo=False),
    "gru": from_torch(UnrolledGRU, {"x": floats(8, 24, 256), "h": floats(8, 256)}, dynamo=True),
}

if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    build_all(MODELS, sys.argv[1:])
