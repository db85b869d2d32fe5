#!/usr/bin/env python3
"""Other people's applications, unchanged, each on the models that it ships with. application_judge.py measures them.

Usage, in an environment made from exporters.txt:
  applications.py make DIR [NAME ...]    writes DIR/NAME/models, the items in calibration/ and test/, and feeds/
  applications.py run DIR NAME [MODELS]  runs the application on its calibration items, and prints its answers

feeds/MODEL/ holds up to 32 of the calls that the application made to that model on its calibration items.
"""

from __future__ import annotations

import functools
import importlib.resources
import json
import random
import re
import shutil
import sys
import tempfile
import time
import wave
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import onnxruntime as ort
from PIL import Image, ImageDraw, ImageFilter, ImageFont

Answerer = Callable[[Path], Any]
KEPT_CALLS = 32
NEAR_TIE = np.log(3 / 2)


class Watch:
    """Sets every session's threads, adds up the time inside them, and shows each call to `observer`."""

    seconds = 0.0
    clock: Callable[[], float]
    observer: Callable[[str, dict[str, np.ndarray]], None] | None = None

    @classmethod
    def install(cls, threads: int = 1) -> None:
        """One thread is timed by the processor's clock, and more by the wall's."""
        cls.clock = staticmethod(time.process_time if threads == 1 else time.perf_counter)
        create, run = ort.InferenceSession.__init__, ort.InferenceSession.run

        def with_threads(session: Any, model: Any, sess_options: Any = None, *args: Any, **named: Any) -> None:
            options = sess_options or ort.SessionOptions()
            options.intra_op_num_threads, options.log_severity_level = threads, 3
            options.add_session_config_entry("session.force_spinning_stop", "1")  # or it takes the next model's core
            create(session, model, options, *args, **named)
            session.stem = Path(model).stem

        def timed(session: Any, names: Any, feed: dict[str, np.ndarray], *args: Any, **named: Any) -> Any:
            if cls.observer:
                cls.observer(session.stem, feed)
            start = cls.clock()
            outputs = run(session, names, feed, *args, **named)
            cls.seconds += cls.clock() - start
            return outputs

        ort.InferenceSession.__init__, ort.InferenceSession.run = with_threads, timed


@functools.cache
def sentences() -> list[str]:
    """Plain sentences from Python's reference manual, in a fixed random order."""
    text = " ".join(" ".join(topics[key].split()) for key in sorted(topics))
    found = sorted(set(re.findall(r"(?<=\. )[A-Z][a-z]*(?:,? [a-z]+){8,20}\.", text)))
    random.Random(0).shuffle(found)
    return found


def accuracy(truth: list[Any], answer: list[Any]) -> float:
    """One less the edit distance for each element of the truth."""
    row = list(range(len(answer) + 1))
    for done, wanted in enumerate(truth, 1):
        above, row = row, [done]
        for index, got in enumerate(answer):
            row.append(min(above[index] + (got != wanted), above[index + 1] + 1, row[-1] + 1))
    return max(0.0, 1 - row[-1] / len(truth))


def from_package(package: str, folder: Path) -> None:
    for model in Path(str(importlib.resources.files(package))).rglob("*.onnx"):
        shutil.copy(model, folder)


class Application:
    """`quality` is the share of the original's quality that other answers keep, and must reach `least`."""

    least: float
    calibrations, tests = 16, 32

    def ship(self, folder: Path) -> None:
        raise NotImplementedError

    def write_item(self, index: int, stem: Path) -> None:
        raise NotImplementedError

    def load(self, models: Path) -> Answerer:
        raise NotImplementedError

    def quality(self, items: list[Path], original: list[Any], answers: list[Any]) -> float:
        raise NotImplementedError


class Reading(Application):
    """An application whose items have a true text, which is in a file beside each."""

    def units(self, text: str) -> list[str]:
        raise NotImplementedError

    def quality(self, items: list[Path], original: list[str], answers: list[str]) -> float:
        truths = [self.units(item.with_suffix(".truth").read_text()) for item in items]
        before, after = (sum(map(accuracy, truths, map(self.units, texts))) for texts in (original, answers))
        return after / before


class Ocr(Reading):
    """RapidOCR: a detector, a direction classifier and a recognizer, on blurred and noisy prints."""

    least, tests = 0.99, 16

    def ship(self, folder: Path) -> None:
        from_package("rapidocr_onnxruntime", folder)

    def write_item(self, index: int, stem: Path) -> None:
        rng = np.random.default_rng(index)
        lines = [f"{sentences()[4 * index + row][:36].strip()} {rng.integers(10000)}" for row in range(4)]
        size = int(rng.integers(14, 28))
        page = Image.new("RGB", (26 * size, 22 * size), tuple(rng.integers(170, 256, 3)))
        for row, line in enumerate(lines):
            place, ink = (size, size * (2 + 4 * row)), tuple(rng.integers(0, 90, 3))
            ImageDraw.Draw(page).text(place, line, ink, ImageFont.load_default(size))
        page = page.rotate(rng.uniform(-3, 3), Image.Resampling.BICUBIC, fillcolor=page.getpixel((0, 0)))
        pixels = np.asarray(page.filter(ImageFilter.GaussianBlur(rng.uniform(0.3, 0.9))))
        noisy = (pixels + rng.normal(0, 6, pixels.shape)).clip(0, 255).astype(np.uint8)
        Image.fromarray(noisy).save(stem.with_suffix(".png"))
        stem.with_suffix(".truth").write_text(" ".join(lines))

    def load(self, models: Path) -> Answerer:
        from rapidocr_onnxruntime import RapidOCR

        paths = {f"{part}_model_path": str(next(models.glob(f"*_{part}_*.onnx"))) for part in ("det", "cls", "rec")}
        reader = RapidOCR(**paths)
        return lambda item: " ".join(text for _, text, _ in reader(item)[0] or [])

    def units(self, text: str) -> list[str]:
        return list("".join(text.split()))


class Finding(Application):
    """A detector. Its answer lists (label, score, left, top, right, bottom).

    Each box that either model is sure of must have a match among all of the other's.
    """

    least, sure = 0.97, 0.45

    def quality(self, items: list[Path], original: list[Any], answers: list[Any]) -> float:
        def overlap(a: np.ndarray, b: np.ndarray) -> float:
            shared = np.prod((np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2])).clip(0))
            return shared / (np.prod(a[2:] - a[:2]) + np.prod(b[2:] - b[:2]) - shared)

        found = [
            any(other[0] == label and overlap(np.array(box), np.array(other[2:])) >= 0.7 for other in theirs)
            for pair in zip(original, answers, strict=True)
            for ours, theirs in (pair, pair[::-1])
            for label, score, *box in ours
            if score >= self.sure
        ]
        return float(np.mean(found))


class Faces(Finding):
    """NudeNet's YOLOv8n, which also finds faces, on photographs with portraits pasted in."""

    least, calibrations, tests = 0.97, 32, 96

    def ship(self, folder: Path) -> None:
        from_package("nudenet", folder)

    def write_item(self, index: int, stem: Path) -> None:
        from trained import photographs

        rng, photos = np.random.default_rng(index), photographs()
        scene = photos[1 + index % 11].resize((640, 480))
        for left in (0, 320):
            side = int(rng.integers(140, 300))
            portrait = photos[0].crop((120, 10, 340, 230)).resize((side, side)).rotate(rng.uniform(-15, 15))
            gamma = rng.uniform(0.6, 1.6)
            portrait = portrait.point(lambda level, gamma=gamma: 255 * (level / 255) ** gamma)
            scene.paste(portrait, (left + int(rng.integers(320 - side)), int(rng.integers(480 - side))))
        scene.save(stem.with_suffix(".jpg"))

    def load(self, models: Path) -> Answerer:
        from nudenet import NudeDetector

        detector = NudeDetector(str(models / "320n.onnx"))

        def corners(left: int, top: int, width: int, height: int) -> tuple[int, ...]:
            return left, top, left + width, top + height

        return lambda item: [
            (each["class"], each["score"], *corners(*each["box"])) for each in detector.detect(str(item))
        ]


class FromOptimum(Application):
    """An export folder of Optimum's, loaded by Optimum and driven by transformers' `generate`."""

    repo: str
    task: str

    def ship(self, folder: Path) -> None:
        from optimum.exporters.onnx import main_export

        main_export(self.repo, folder, task=self.task, do_validation=False)
        for unmerged in ("decoder_model.onnx", "decoder_with_past_model.onnx"):
            (folder / unmerged).unlink(missing_ok=True)

    def convert_for_ctranslate2(self, folder: Path) -> None:
        from ctranslate2.converters import TransformersConverter

        TransformersConverter(self.repo).convert(str(folder), quantization="int8", force=True)


class Transcribe(Reading, FromOptimum):
    """Whisper: an encoder, and a merged decoder with both of its passes inside an If."""

    repo, task, least, tests = "openai/whisper-tiny", "automatic-speech-recognition-with-past", 0.98, 24

    @functools.cached_property
    def voice(self) -> Any:
        from huggingface_hub import hf_hub_download
        from piper import PiperVoice

        name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
        return PiperVoice.load(*(hf_hub_download("rhasspy/piper-voices", file) for file in (name, f"{name}.json")))

    def write_item(self, index: int, stem: Path) -> None:
        from piper import SynthesisConfig

        text = " ".join(sentences()[2 * index : 2 * index + 2])
        with wave.open(str(stem.with_suffix(".wav")), "wb") as file:
            self.voice.synthesize_wav(text, file, SynthesisConfig(noise_scale=0, noise_w_scale=0))
        stem.with_suffix(".truth").write_text(text)

    @functools.cached_property
    def processor(self) -> Any:
        from transformers import WhisperProcessor

        return WhisperProcessor.from_pretrained(self.repo)

    def features(self, item: Path) -> Any:
        with wave.open(str(item)) as file:
            sound, rate = np.frombuffer(file.readframes(file.getnframes()), np.int16) / 32768, file.getframerate()
        sound = np.interp(np.arange(0, len(sound), rate / 16000), np.arange(len(sound)), sound)
        return self.processor(sound, sampling_rate=16000, return_tensors="pt").input_features

    def load(self, models: Path) -> Answerer:
        from optimum.onnxruntime import ORTModelForSpeechSeq2Seq

        model = ORTModelForSpeechSeq2Seq.from_pretrained(models)

        def transcribe(item: Path) -> str:
            tokens = model.generate(self.features(item), language="en", task="transcribe", max_new_tokens=96)
            return self.processor.decode(tokens[0], skip_special_tokens=True)

        return transcribe

    def load_ctranslate2(self, folder: Path) -> Answerer:
        import ctranslate2

        model = ctranslate2.models.Whisper(str(folder), intra_threads=1, compute_type="int8")
        prompt = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]

        def transcribe(item: Path) -> str:
            features = ctranslate2.StorageView.from_array(np.ascontiguousarray(self.features(item).numpy()))
            start = time.process_time()
            result = model.generate(features, [prompt], beam_size=1, max_length=192)
            Watch.seconds += time.process_time() - start
            return self.processor.decode(result[0].sequences_ids[0], skip_special_tokens=True)

        return transcribe

    def units(self, text: str) -> list[str]:
        return re.findall(r"[a-z]+", text.lower())


class Writing(FromOptimum):
    """An application that writes text, with no one true answer. Its answer is the tokens.

    Two greedy texts part at their first near tie. So the original reads the other's text, and each token counts if
    it is the original's first choice there, or one that the original rates at least 2/3 as likely.
    """

    least = 0.97

    @functools.cached_property
    def tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        return AutoTokenizer.from_pretrained(self.repo)

    def logits(self, item: Path, tokens: list[int]) -> np.ndarray:
        """The original's scores for each of these tokens, given the ones before it."""
        raise NotImplementedError

    def quality(self, items: list[Path], original: list[Any], answers: list[Any]) -> float:
        regrets = []
        for item, tokens in zip(items, answers, strict=True):
            scores = self.logits(item, tokens)
            regrets += list(scores.max(1) - scores[np.arange(len(tokens)), tokens])
        return float(np.mean(np.array(regrets) <= NEAR_TIE))


class Chat(Writing):
    """SmolLM2 with a cache: one graph reads the prompt and then writes 32 tokens."""

    repo, task, tests, length = "HuggingFaceTB/SmolLM2-135M-Instruct", "text-generation-with-past", 16, 32

    def write_item(self, index: int, stem: Path) -> None:
        asks = (
            "Explain this to a child:",
            "Write a story about this:",
            "Give three questions on this:",
            "Is this true?",
        )
        stem.with_suffix(".txt").write_text(f"{asks[index % 4]} {' '.join(sentences()[3 * index :][: 1 + index % 3])}")

    def prompt(self, item: Path) -> list[int]:
        turn = [{"role": "user", "content": item.read_text()}]
        return self.tokenizer.apply_chat_template(turn, add_generation_prompt=True)

    def load(self, models: Path) -> Answerer:
        import torch
        from optimum.onnxruntime import ORTModelForCausalLM

        model = ORTModelForCausalLM.from_pretrained(models)

        def write(item: Path) -> list[int]:
            ids = torch.tensor([self.prompt(item)])
            endless = {"max_new_tokens": self.length, "eos_token_id": -1, "do_sample": False}
            return model.generate(ids, attention_mask=torch.ones_like(ids), **endless)[0, ids.shape[1] :].tolist()

        return write

    def load_ctranslate2(self, folder: Path) -> Answerer:
        import ctranslate2

        model = ctranslate2.Generator(str(folder), intra_threads=1, compute_type="int8")

        def write(item: Path) -> list[int]:
            prompt, start = self.tokenizer.convert_ids_to_tokens(self.prompt(item)), time.process_time()
            result = model.generate_batch(
                [prompt], max_length=self.length, end_token=[], include_prompt_in_result=False
            )
            Watch.seconds += time.process_time() - start
            return result[0].sequences_ids[0]

        return write

    @functools.cached_property
    def reference(self) -> Any:
        from transformers import AutoModelForCausalLM

        return AutoModelForCausalLM.from_pretrained(self.repo, dtype="float32").requires_grad_(False)

    def logits(self, item: Path, tokens: list[int]) -> np.ndarray:
        import torch

        return self.reference(torch.tensor([self.prompt(item) + tokens[:-1]])).logits[0, -len(tokens) :].numpy()


APPLICATIONS: dict[str, Application] = {"ocr": Ocr(), "faces": Faces(), "transcribe": Transcribe(), "chat": Chat()}


def items_in(folder: Path) -> list[Path]:
    return sorted(file for file in folder.iterdir() if file.suffix != ".truth")


def save_feeds(answerer: Answerer, items: list[Path], folder: Path) -> None:
    """Keep an even sample of each model's calls. Its first call for an item is kept for every fourth item."""
    calls: dict[str, int] = {}
    rng = random.Random(0)

    def keep(model: str, feed: dict[str, np.ndarray]) -> None:
        seen = calls[model] = calls.get(model, 0) + 1
        slot = seen - 1 if seen <= KEPT_CALLS else rng.randrange(seen)
        (folder / model).mkdir(parents=True, exist_ok=True)
        if model not in started and number % 4 == 0 and seen > 1:
            np.savez(folder / model / f"first{number:03}.npz", **feed)
        elif slot < KEPT_CALLS:
            np.savez(folder / model / f"{slot:03}.npz", **feed)
        started.add(model)

    Watch.observer = keep
    for number, item in enumerate(items):  # noqa: B007
        started: set[str] = set()
        answerer(item)
    Watch.observer = None


def make(application: Application, folder: Path) -> None:
    if folder.exists():
        return
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        made = Path(scratch, folder.name)
        for part in ("models", "calibration", "test"):
            (made / part).mkdir(parents=True)
        application.ship(made / "models")
        for index in range(application.calibrations + application.tests):
            part = "calibration" if index < application.calibrations else "test"
            application.write_item(index, made / part / f"{index:03}")
        save_feeds(application.load(made / "models"), items_in(made / "calibration"), made / "feeds")
        made.rename(folder)


def main(applications: dict[str, Application]) -> None:
    match sys.argv[1:]:
        case ["make", folder, *names]:
            Watch.install()
            Path(folder).mkdir(parents=True, exist_ok=True)
            for name in names or applications:
                make(applications[name], Path(folder, name))
                print(name, flush=True)
        case ["run", folder, name, *models]:
            answerer = applications[name].load(Path(models[0]) if models else Path(folder, name, "models"))
            for item in items_in(Path(folder, name, "calibration")):
                print(json.dumps(answerer(item)))
        case _:
            sys.exit(__doc__)


if __name__ == "__main__":
    main(APPLICATIONS)
