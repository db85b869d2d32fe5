#!/usr/bin/env python3
"""Time each of onnxopt's commands, through the command line and the API, with 1 and with 100 samples.

Run it with the Python that has onnxopt; it needs GNU time. Each run is a new process with an empty cache, so the
seconds include starting up. The memory is the peak of the largest process, which may be a child of onnxopt.
"""

from __future__ import annotations

import argparse
import itertools
import os
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
from optimizers import measure
from scale import transformer

import onnxopt
from onnxopt.runtime.environment import cpu_and_runtime

MODELS = {"small": (2, 64), "large": (24, 256)}
"""The layers and the width of an encoder. They have 0.4 MB and 76 MB of weights."""
LENGTH = 32
INTERFACES = ("CLI", "API")


class Case(NamedTuple):
    """One job, as arguments and as a Python expression that is true on success. Both run in the model's folder."""

    arguments: str
    call: str


def optimizing(**options: str) -> Case:
    flags = "".join(f" --{name} {value}" for name, value in options.items())
    return Case(
        f"optimize model.onnx -o out.onnx --inputs samples{flags}",
        f"optimize('model.onnx', 'out.onnx', inputs='samples', **{options}).verified",
    )


CASES = {
    "optimize": optimizing(),
    "optimize-cpu": optimizing(target="ort-cpu"),
    "optimize-int8": optimizing(target="ort-cpu", precision="int8"),
    "optimize-fp16": optimizing(target="tensorrt", precision="fp16"),
    "bench": Case(
        "bench model.onnx optimized.onnx --inputs samples --backend ort-cpu --seconds 0",
        "bench(['model.onnx', 'optimized.onnx'], inputs='samples', backends=['ort-cpu'], seconds=0).rows",
    ),
    "compare": Case(
        "compare model.onnx optimized.onnx --inputs samples",
        "compare('model.onnx', 'optimized.onnx', inputs='samples').agrees",
    ),
    "inspect": Case("inspect model.onnx --inputs samples", "inspect('model.onnx', inputs='samples').nodes"),
    "check": Case("check", "check().passed"),
    "build": Case(
        "build model.onnx -o out.engine --inputs samples", "build('model.onnx', 'out.engine', inputs='samples').built"
    ),
    "partition": Case(
        "partition model.onnx -o pieces --inputs samples", "partition('model.onnx', 'pieces', inputs='samples').pieces"
    ),
    "doctor": Case("doctor", "doctor().healthy"),
}


def prepare(folder: Path, model: str, samples: int, cases: list[str]) -> None:
    """The model, its samples, and what these cases need of an earlier command."""
    layers, width = MODELS[model]
    transformer(folder / "model.onnx", layers, width)
    (folder / "samples").mkdir()
    rng = np.random.default_rng(0)
    for index in range(samples):
        np.savez(folder / "samples" / f"{index:03}.npz", x0=rng.standard_normal((1, LENGTH, width), np.float32))
    if {"bench", "compare"} & {*cases}:
        onnxopt.optimize(folder / "model.onnx", folder / "optimized.onnx", verify=False)
    if "check" in cases:
        (folder / "onnxopt.toml").write_text('[[model]]\npath = "model.onnx"\ninputs = "samples"\ntensorrt = false\n')
        onnxopt.check(update=True, config=folder / "onnxopt.toml")


def cells(case: Case, interface: str, folder: Path, limit_s: float) -> str:
    """The seconds and the megabytes of one run."""
    if interface == "CLI":
        words = [sys.executable, "-m", "onnxopt", *case.arguments.split()]
    else:
        words = [sys.executable, "-c", f"import onnxopt; assert onnxopt.{case.call}"]
    with tempfile.TemporaryDirectory() as cache:
        try:
            cost = measure(words, limit_s, cwd=folder, env={**os.environ, "ONNXOPT_CACHE_DIR": cache})
        except RuntimeError as error:
            print(f"{interface} of {case.arguments}: {error}", file=sys.stderr)
            return "failed | –"
    return f"{cost['tool_s']:.1f} | {cost['tool_mb']:.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)}; default: all")
    parser.add_argument("--model", action="append", choices=MODELS, help="default: both")
    parser.add_argument("--samples", action="append", type=int, help="default: 1 and 100")
    parser.add_argument("--limit", type=float, default=120, help="the seconds after which a run is stopped")
    args = parser.parse_args()
    if unknown := {*args.cases} - {*CASES}:
        parser.error(f"there is no case {min(unknown)}")
    cases = args.cases or list(CASES)
    cpu, runtime = cpu_and_runtime()
    print(f"{cpu}, {os.cpu_count()} cores, ONNX Runtime {runtime}\n")
    print("| Command | Model | Samples | CLI s | CLI MB | API s | API MB |\n|---|---|--:|--:|--:|--:|--:|")
    for index, (model, samples) in enumerate(itertools.product(args.model or MODELS, args.samples or (1, 100))):
        with tempfile.TemporaryDirectory() as name:
            os.environ["ONNXOPT_CACHE_DIR"] = os.path.join(name, "cache")
            prepare(Path(name), model, samples, cases)
            for case in cases:
                takes_model = case != "doctor"
                too_few = case == "optimize-int8" and samples < 2  # one to calibrate on and one to hold back
                if too_few or (index and not takes_model):
                    continue
                figures = " | ".join(cells(CASES[case], each, Path(name), args.limit) for each in INTERFACES)
                setting = f"{model} | {samples}" if takes_model else "– | –"
                print(f"| {case} | {setting} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
