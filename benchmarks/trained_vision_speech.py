#!/usr/bin/env python3
"""Three trained models of other kinds for lossy.py: a detector, a speech recognizer and a mobile network.

Usage: trained_vision_speech.py OUT_DIR [NAME ...]

It needs the packages of exporters.txt, and the program espeak-ng, which speaks the recognizer's sentences.
"""

from __future__ import annotations

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as fn
import transformers as hf
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from trained import IMAGENET, Feeds, Recipe, build_all, crops, export, from_torch, passages

VOICES = ("en-us", "en-gb", "en-us+f3", "en-gb-scotland+f2", "en-029")
ESPEAK_RATE, RATE, SECONDS, WAV_HEADER = 22050, 16000, 3, 44
TIMM_TO_TRANSFORMERS = {
    r"model\.conv1": "model.embedder.embedder.convolution",
    r"model\.bn1": "model.embedder.embedder.normalization",
    r"layer(\d)\.(\d)": lambda m: f"encoder.stages.{int(m[1]) - 1}.layers.{m[2]}",
    r"\.conv(\d)": lambda m: f".layer.{int(m[1]) - 1}.convolution",
    r"\.bn(\d)": lambda m: f".layer.{int(m[1]) - 1}.normalization",
    r"downsample\.0": "shortcut.convolution",
    r"downsample\.1": "shortcut.normalization",
}


def weights_of(repo: str) -> dict[str, torch.Tensor]:
    return load_file(hf_hub_download(repo, "model.safetensors"))


class Detector(torch.nn.Module):
    """DETR, whose backbone's weights are published under timm's names."""

    def __init__(self, repo: str) -> None:
        super().__init__()
        backbone = hf.ResNetConfig(out_features=["stage4"])
        own = {"use_timm_backbone": False, "use_pretrained_backbone": False, "backbone": None}
        self.model = hf.DetrForObjectDetection(hf.DetrConfig(backbone_config=backbone, num_labels=91, **own))
        weights = {name: tensor for name, tensor in weights_of(repo).items() if "num_batches" not in name}
        for old, new in TIMM_TO_TRANSFORMERS.items():
            weights = {re.sub(old, new, name): tensor for name, tensor in weights.items()}
        self.model.load_state_dict(weights)

    def forward(self, pixels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        found = self.model(pixels)
        return found.logits, found.pred_boxes


def detector(path: Path) -> Feeds:
    calibration, test = crops(48, *IMAGENET)
    export(Detector("facebook/detr-resnet-50"), path, test[0], ["logits", "boxes"], dynamo=False)
    return calibration, test


class MobileNet(torch.nn.Module):
    """MobileNetV3-Large, from timm's weights."""

    def __init__(self, repo: str) -> None:
        super().__init__()
        self.weights = weights_of(repo)

    def conv(self, x: torch.Tensor, name: str, norm: str = "", stride: int = 1) -> torch.Tensor:
        kernel, bias = self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias")
        y = fn.conv2d(x, kernel, bias, stride, kernel.shape[-1] // 2, groups=x.shape[1] if "_dw" in name else 1)
        parts = ("running_mean", "running_var", "weight", "bias")
        return fn.batch_norm(y, *(self.weights[f"{norm}.{part}"] for part in parts)) if norm else y

    def block(self, x: torch.Tensor, stage: int, index: int) -> torch.Tensor:
        name, act = f"blocks.{stage}.{index}", fn.relu if stage < 3 else fn.hardswish
        y = act(self.conv(x, f"{name}.conv_pw", f"{name}.bn1"))
        y = act(self.conv(y, f"{name}.conv_dw", f"{name}.bn2", 2 if index == 0 and stage != 4 else 1))
        if f"{name}.se.conv_reduce.weight" in self.weights:
            squeezed = fn.relu(self.conv(fn.adaptive_avg_pool2d(y, 1), f"{name}.se.conv_reduce"))
            y = y * fn.hardsigmoid(self.conv(squeezed, f"{name}.se.conv_expand"))
        y = self.conv(y, f"{name}.conv_pwl", f"{name}.bn3")
        return x + y if index else y

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        x = fn.hardswish(self.conv(pixels, "conv_stem", "bn1", 2))
        y = fn.relu(self.conv(x, "blocks.0.0.conv_dw", "blocks.0.0.bn1"))
        x = x + self.conv(y, "blocks.0.0.conv_pw", "blocks.0.0.bn2")
        for stage, depth in enumerate((2, 3, 4, 2, 3), 1):
            for index in range(depth):
                x = self.block(x, stage, index)
        x = fn.hardswish(self.conv(x, "blocks.6.0.conv", "blocks.6.0.bn1"))
        x = fn.hardswish(self.conv(fn.adaptive_avg_pool2d(x, 1), "conv_head"))
        return fn.linear(x.flatten(1), self.weights["classifier.weight"], self.weights["classifier.bias"])


def mobilenet(path: Path) -> Feeds:
    calibration, test = crops(96, *IMAGENET)
    export(MobileNet("timm/mobilenetv3_large_100.ra_in1k"), path, test[0], ["logits"], dynamo=False)
    return calibration, test


def speech(_: str) -> Feeds:
    """The first seconds of passages from Python's manual, in several voices."""
    repo, feeds = "distilbert/distilgpt2", []
    tokenizer = hf.AutoTokenizer.from_pretrained(repo)
    for index, ids in enumerate(passages(repo, 32, 16 + 24)):
        command = ["espeak-ng", "--stdout", "-s", "150", "-v", VOICES[index % len(VOICES)]]
        wav = subprocess.run(command, input=tokenizer.decode(ids[0]).encode(), capture_output=True, check=True).stdout
        samples = np.frombuffer(wav[WAV_HEADER:], np.int16)
        wave = np.interp(np.arange(SECONDS * RATE) * ESPEAK_RATE / RATE, np.arange(len(samples)), samples)
        feeds.append({"input_values": ((wave - wave.mean()) / wave.std()).astype(np.float32)[None]})
    return feeds[:16], feeds[16:]


MODELS: dict[str, Recipe] = {
    "detr": detector,
    "mobilenet_v3": mobilenet,
    "wav2vec2": from_torch(
        hf.AutoModelForCTC.from_pretrained, "facebook/wav2vec2-base-960h", "logits", speech, dynamo=False
    ),
}

if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    build_all(MODELS, sys.argv[1:])
