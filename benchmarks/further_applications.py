#!/usr/bin/env python3
"""Four applications of other kinds than those of applications.py: translation, dictation, search and object detection.

Usage, in an environment made from exporters.txt:
  further_applications.py make DIR [NAME ...]    as in applications.py
  further_applications.py run DIR NAME [MODELS]  as in applications.py
  further_applications.py judge DIR ...          as application_judge.py, with its arguments
"""

from __future__ import annotations

import functools
import re
import sys
import wave
from pathlib import Path
from typing import Any

import applications
import numpy as np
import onnxruntime as ort
from applications import Answerer, Application, Finding, FromOptimum, Reading, Transcribe, Writing, sentences


class Translate(Writing):
    """T5: an encoder and a merged decoder translate two sentences into German."""

    repo, task, tests = "google-t5/t5-small", "text2text-generation-with-past", 24

    def write_item(self, index: int, stem: Path) -> None:
        stem.with_suffix(".txt").write_text(" ".join(sentences()[2 * index :][: 1 + index % 2]))

    def prompt(self, item: Path) -> Any:
        return self.tokenizer(f"translate English to German: {item.read_text()}", return_tensors="pt")

    def load(self, models: Path) -> Answerer:
        from optimum.onnxruntime import ORTModelForSeq2SeqLM

        model = ORTModelForSeq2SeqLM.from_pretrained(models)
        return lambda item: model.generate(**self.prompt(item), max_new_tokens=64, num_beams=1)[0, 1:].tolist()

    @functools.cached_property
    def reference(self) -> Any:
        from transformers import AutoModelForSeq2SeqLM

        return AutoModelForSeq2SeqLM.from_pretrained(self.repo).requires_grad_(False)

    def logits(self, item: Path, tokens: list[int]) -> np.ndarray:
        import torch

        return self.reference(**self.prompt(item), labels=torch.tensor([tokens])).logits[0].numpy()


class Dictate(Reading, FromOptimum):
    """wav2vec 2.0 with a CTC head, on one spoken sentence."""

    repo, task, least, tests = "facebook/wav2vec2-base-960h", "automatic-speech-recognition", 0.98, 16
    speaker = Transcribe()

    def write_item(self, index: int, stem: Path) -> None:
        with wave.open(str(stem.with_suffix(".wav")), "wb") as file:
            self.speaker.voice.synthesize_wav(sentences()[index], file)
        stem.with_suffix(".truth").write_text(sentences()[index])

    def load(self, models: Path) -> Answerer:
        from optimum.onnxruntime import ORTModelForCTC
        from transformers import Wav2Vec2Processor

        model, processor = ORTModelForCTC.from_pretrained(models), Wav2Vec2Processor.from_pretrained(self.repo)

        def dictate(item: Path) -> str:
            with wave.open(str(item)) as file:
                sound, rate = np.frombuffer(file.readframes(file.getnframes()), np.int16) / 32768, file.getframerate()
            sound = np.interp(np.arange(0, len(sound), rate / 16000), np.arange(len(sound)), sound)
            logits = model(processor(sound, sampling_rate=16000, return_tensors="pt").input_values).logits
            return processor.decode(logits[0].argmax(-1))

        return dictate

    def units(self, text: str) -> list[str]:
        return re.findall(r"[a-z]+", text.lower())


class Search(Application):
    """An embedding model picks 8 of 24 passages for a query, and a cross-encoder chooses among those.

    An item counts if the passage that comes first is one of the original's first two.
    """

    least = 0.96
    parts = (
        ("embedder", "sentence-transformers/all-MiniLM-L6-v2", "feature-extraction"),
        ("reranker", "cross-encoder/ms-marco-MiniLM-L6-v2", "text-classification"),
    )

    def ship(self, folder: Path) -> None:
        from optimum.exporters.onnx import main_export

        for name, repo, task in self.parts:
            main_export(repo, folder / name, task=task, do_validation=False, library_name="transformers")

    def write_item(self, index: int, stem: Path) -> None:
        rng = np.random.default_rng(index)
        passages = [" ".join(rng.choice(sentences(), rng.integers(1, 4))) for _ in range(24)]
        query = " ".join(rng.choice(passages[0].split(), 4))
        stem.with_suffix(".txt").write_text("\n".join([query, *passages]))

    def load(self, models: Path) -> Answerer:
        from optimum.onnxruntime import ORTModelForFeatureExtraction, ORTModelForSequenceClassification
        from transformers import AutoTokenizer

        embedder = ORTModelForFeatureExtraction.from_pretrained(models / "embedder")
        reranker = ORTModelForSequenceClassification.from_pretrained(models / "reranker")
        tokenize = functools.partial(
            AutoTokenizer.from_pretrained(models / "embedder"), padding=True, return_tensors="np"
        )

        def search(item: Path) -> list[int]:
            query, *passages = item.read_text().splitlines()
            tokens = tokenize([query, *passages])
            vectors = (embedder(**tokens).last_hidden_state * tokens["attention_mask"][..., None]).sum(1)
            vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
            nearest = np.argsort(-vectors[1:] @ vectors[0])[:8]
            scores = reranker(**tokenize([query] * len(nearest), [passages[at] for at in nearest])).logits[:, 0]
            return nearest[np.argsort(-scores)].tolist()

        return search

    def quality(self, items: list[Path], original: list[Any], answers: list[Any]) -> float:
        return float(np.mean([ours[0] in theirs[:2] for theirs, ours in zip(original, answers, strict=True)]))


class Objects(Finding):
    """DETR, on parts of photographs at 320 pixels."""

    least, sure = 0.95, 0.9
    side = 320

    def ship(self, folder: Path) -> None:
        import torch
        from trained_vision_speech import Detector

        model, example = Detector("facebook/detr-resnet-50").eval(), torch.zeros(1, 3, self.side, self.side)
        names = {"input_names": ["pixels"], "output_names": ["logits", "boxes"]}
        torch.onnx.export(model, (example,), folder / "model.onnx", dynamo=False, **names)

    @functools.cached_property
    def photos(self) -> list[Any]:
        from trained import photographs

        return photographs()

    def write_item(self, index: int, stem: Path) -> None:
        rng, photo = np.random.default_rng(index), self.photos[index % len(self.photos)]
        left, top, right, bottom = rng.uniform(0, 0.15, 4) * np.tile(photo.size, 2)
        photo.crop((left, top, photo.width - right, photo.height - bottom)).save(stem.with_suffix(".jpg"))

    def load(self, models: Path) -> Answerer:
        from PIL import Image
        from trained import IMAGENET

        session, (mean, spread) = ort.InferenceSession(str(models / "model.onnx")), IMAGENET

        def detect(item: Path) -> list[Any]:
            pixels = (np.asarray(Image.open(item).resize((self.side, self.side))) / 255 - mean) / spread
            (logits,), (boxes,) = session.run(None, {"pixels": pixels.transpose(2, 0, 1)[None].astype(np.float32)})
            scores = (np.exp(logits) / np.exp(logits).sum(1, keepdims=True))[:, :-1]
            corners = np.hstack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2])
            found = zip(scores.argmax(1).tolist(), scores.max(1).tolist(), corners.tolist(), strict=True)
            return [(label, score, *box) for label, score, box in found if score > 0.3]

        return detect


APPLICATIONS: dict[str, Application] = {
    "translate": Translate(),
    "dictate": Dictate(),
    "search": Search(),
    "objects": Objects(),
}

if __name__ == "__main__":
    if sys.argv[1:2] == ["judge"]:
        import application_judge

        del sys.argv[1]
        application_judge.main(APPLICATIONS, __file__)
    else:
        applications.main(APPLICATIONS)
