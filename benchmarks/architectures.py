#!/usr/bin/env python3
"""Export architectures that are in no other set: a dozen that were profiled for rules, and eight that were not.

Usage: architectures.py profiled|unseen OUT_DIR [NAME ...]
"""

from __future__ import annotations

import sys
from collections.abc import Callable

import torch
import transformers as hf
from both_exporters import DECODER, SMALL, TEXT, architecture
from corpus import Recipe, build_all, floats, from_torch, image, ints, untrained
from torch import nn


def conv(inputs: int, outputs: int, kernel: int = 1, groups: int = 1, relu: bool = True) -> nn.Module:
    window = nn.Conv2d(inputs, outputs, kernel, 1, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(window, nn.BatchNorm2d(outputs), nn.ReLU() if relu else nn.Identity())


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        widths = [16, 32, 64, 128]
        pairs = zip([3, *widths], widths, strict=False)
        self.down = nn.ModuleList(nn.Sequential(conv(a, b, 3), conv(b, b, 3)) for a, b in pairs)
        self.enlarge = nn.ModuleList(nn.ConvTranspose2d(2 * w, w, 2, 2) for w in widths[-2::-1])
        self.up = nn.ModuleList(nn.Sequential(conv(2 * w, w, 3), conv(w, w, 3)) for w in widths[-2::-1])
        self.classes = nn.Conv2d(16, 4, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        skips = [self.down[0](x)]
        for block in self.down[1:]:
            skips.append(block(nn.functional.max_pool2d(skips[-1], 2)))
        x = skips.pop()
        for enlarge, block in zip(self.enlarge, self.up, strict=True):
            x = block(torch.cat([skips.pop(), enlarge(x)], 1))
        return self.classes(x).softmax(1)


class Dense(nn.Module):
    """A DenseNet's layer, which normalizes all the features so far before it adds its own."""

    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.body = nn.Sequential(nn.BatchNorm2d(inputs), nn.ReLU(), conv(inputs, 128), nn.Conv2d(128, 32, 3, 1, 1))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.cat([x, self.body(x)], 1)


def densenet() -> nn.Module:
    layers, width = [nn.Conv2d(3, 64, 7, 2, 3), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], 64
    for count in (4, 8, 12):
        layers += [Dense(width + 32 * index) for index in range(count)]
        width += 32 * count
        layers += [nn.BatchNorm2d(width), nn.ReLU(), nn.Conv2d(width, width // 2, 1), nn.AvgPool2d(2)]
        width //= 2
    return nn.Sequential(*layers)


class Shuffled(nn.Module):
    """A ShuffleNet's unit: half of the channels are worked on, and then interleaved with the others."""

    def __init__(self, width: int) -> None:
        super().__init__()
        half = width // 2
        self.body = nn.Sequential(conv(half, half), conv(half, half, 3, half, relu=False), conv(half, half))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        kept, worked = x.chunk(2, 1)
        return torch.cat([kept, self.body(worked)], 1).unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)


def shufflenet() -> nn.Module:
    layers = [nn.Conv2d(3, 24, 3, 2, 1), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    for inputs, width, count in ((24, 116, 3), (116, 232, 7), (232, 464, 3)):
        layers += [nn.AvgPool2d(2), conv(inputs, width), *(Shuffled(width) for _ in range(count))]
    return nn.Sequential(*layers)


def upscaler() -> nn.Module:
    """Super-resolution with PReLU, as in Real-ESRGAN's compact model."""
    body = [layer for inputs in (3, *[64] * 6) for layer in (nn.Conv2d(inputs, 64, 3, 1, 1), nn.PReLU(64))]
    return nn.Sequential(*body, nn.Conv2d(64, 48, 3, 1, 1), nn.PixelShuffle(4))


class Restyled(nn.Module):
    """A residual block of style transfer, with reflected borders and instance norms."""

    def __init__(self) -> None:
        super().__init__()
        halves = [
            (nn.Conv2d(64, 64, 3, 1, 1, padding_mode="reflect"), nn.InstanceNorm2d(64, affine=True)) for _ in "ab"
        ]
        self.body = nn.Sequential(*halves[0], nn.ReLU(), *halves[1])

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.body(x)


def style_transfer() -> nn.Module:
    blocks = (Restyled() for _ in range(3))
    ending = (nn.Upsample(scale_factor=2), nn.Conv2d(64, 32, 3, 1, 1), nn.ReLU(), nn.Conv2d(32, 3, 9, 1, 4))
    return nn.Sequential(nn.Conv2d(3, 64, 3, 2, 1), nn.ReLU(), *blocks, *ending)


def own(make: Callable[[], nn.Module], feed: dict, *, dynamo: bool) -> Recipe:
    return from_torch(lambda: untrained(make()), feed, dynamo=dynamo)


def headed(auto: type, config: hf.PretrainedConfig, feed: dict, *, dynamo: bool) -> Recipe:
    return from_torch(lambda: untrained(auto.from_config(config)), feed, dynamo=dynamo)


ENCODER = {**SMALL, "vocab_size": 1000}
SOUND = {"input_values": floats(1, 32000)}
PROFILED: dict[str, Recipe] = {
    "deberta": architecture(
        hf.DebertaV2Config(**ENCODER, relative_attention=True, position_buckets=256, pos_att_type=["p2c", "c2p"]),
        TEXT,
        dynamo=False,
    ),
    "gemma": architecture(hf.Gemma2Config(**DECODER, num_key_value_heads=2, head_dim=64), TEXT, dynamo=True),
    "conformer": architecture(hf.Wav2Vec2ConformerConfig(**SMALL, conv_dim=(128,) * 7), SOUND, dynamo=False),
    "efficientnet": architecture(
        hf.EfficientNetConfig(width_coefficient=1.0, depth_coefficient=1.0, hidden_dim=1280), image(224), dynamo=False
    ),
    "poolformer": architecture(hf.PoolFormerConfig(depths=[1, 1, 3, 1]), image(224), dynamo=True),
    "levit": architecture(hf.LevitConfig(depths=[2, 2, 2]), image(224), dynamo=False),
    "hifigan": own(
        lambda: hf.SpeechT5HifiGan(hf.SpeechT5HifiGanConfig(upsample_initial_channel=128)),
        {"spectrogram": floats(1, 40, 80)},
        dynamo=False,
    ),
    "unet": own(UNet, image(128), dynamo=True),
    "densenet": own(densenet, image(160), dynamo=False),
    "shufflenet": own(shufflenet, image(224), dynamo=True),
    "upscaler": own(upscaler, image(64), dynamo=False),
    "style_transfer": own(style_transfer, image(128), dynamo=True),
}
UNSEEN: dict[str, Recipe] = {
    "albert": headed(hf.AutoModelForSequenceClassification, hf.AlbertConfig(**ENCODER), TEXT, dynamo=True),
    "beit": headed(hf.AutoModelForImageClassification, hf.BeitConfig(**SMALL), image(224), dynamo=False),
    "bloom": architecture(
        hf.BloomConfig(vocab_size=1000, hidden_size=384, n_layer=4, n_head=6, use_cache=False), TEXT, dynamo=True
    ),
    "qwen3": architecture(
        hf.Qwen3Config(**DECODER, num_key_value_heads=2, head_dim=64), {"input_ids": ints(1000, 1, 64)}, dynamo=True
    ),
    "focalnet": architecture(hf.FocalNetConfig(embed_dim=48, depths=[1, 1, 2, 1]), image(224), dynamo=False),
    "regnet": architecture(
        hf.RegNetConfig(hidden_sizes=[48, 104, 208, 440], depths=[1, 3, 6, 6], groups_width=8), image(224), dynamo=True
    ),
    "pvt": architecture(hf.PvtV2Config(depths=[1, 1, 1, 1]), image(224), dynamo=False),
    "hubert": architecture(
        hf.HubertConfig(**SMALL, conv_dim=(128,) * 7, feat_extract_norm="layer", do_stable_layer_norm=True),
        SOUND,
        dynamo=True,
    ),
}

if __name__ == "__main__":
    sets = {"profiled": PROFILED, "unseen": UNSEEN}
    if len(sys.argv) < 3 or sys.argv[1] not in sets:
        sys.exit(__doc__)
    build_all(sets[sys.argv[1]], sys.argv[2:])
