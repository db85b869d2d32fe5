#!/usr/bin/env python3
"""Give a tool an application's models, and judge the application with what comes back: its speed and its answers.

Run it in an environment made from exporters.txt, on a folder made by applications.py. A tool is one of:

  'label=COMMAND'       run once by sh. {in} and {out} are folders of models, {application} is a command that runs
                        the application from {in} on its calibration items, and {scratch} is an empty folder.
  'label=each COMMAND'  run for each .onnx file. {in} and {out} are files, and {feeds} is a folder of its real inputs.
  ort-dynamic           ONNX Runtime's dynamic quantizer on products and tables, as Optimum applies it.
  ctranslate2           that engine in int8, where it has the model. It does not use ONNX.

`speedup` is of the processor time inside the models, on one thread, over the test items; `whole` includes the
application's own code. Both copies answer each item in turn. A result under the least quality is a fault, and scores 1.
"""

from __future__ import annotations

import argparse
import json
import shlex
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import applications
import torch
import transformers
from applications import Answerer, Application, Watch, items_in

Row = dict[str, Any]
FIGURES = {"speedup": 2, "whole": 2, "size": 2, "quality": 3, "tool_s": 0}
DYNAMIC = (
    "import sys; from onnxruntime.quantization import quantize_dynamic as q; "
    "q(*sys.argv[1:], ['MatMul', 'Gather'], True, True, extra_options={'EnableSubgraph': True})"
)
PEERS = {"ort-dynamic": f"each {shlex.join([sys.executable, '-c', DYNAMIC])} {{in}} {{out}}", "ctranslate2": ""}


def shell(command: str, **places: object) -> None:
    for name, place in places.items():
        command = command.replace(f"{{{name.rstrip('_')}}}", str(place))
    done = subprocess.run(command, shell=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False)
    print(done.stdout, file=sys.stderr)
    if done.returncode:
        raise RuntimeError(f"exit {done.returncode}: {done.stdout.strip()[-150:]}")


def apply(command: str, script: str, folder: Path, scratch: Path) -> Path:
    """The tool gets a copy of the models, and never the test items."""
    source, output = Path(shutil.copytree(folder / "models", scratch / "in")), scratch / "out"
    if command.startswith("each "):
        shutil.copytree(source, output, ignore=shutil.ignore_patterns("*.onnx", "*.onnx_data"))
        for model in sorted(source.rglob("*.onnx")):
            shell(command[5:], in_=model, out=output / model.relative_to(source), feeds=folder / "feeds" / model.stem)
    else:
        (scratch / "scratch").mkdir()
        run = shlex.join([sys.executable, script, "run", str(folder.parent), folder.name, str(source)])
        shell(command, in_=source, out=output, application=run, scratch=scratch / "scratch")
    shutil.rmtree(source)
    return output


def race(application: Application, before: Answerer, after: Answerer, items: list[Path]) -> Row:
    answers: tuple[list[Any], list[Any]] = [], []
    inside, whole = [0.0, 0.0], [0.0, 0.0]
    before(items[0]), after(items[0])
    for item in items:
        for side, answerer in enumerate((before, after)):
            Watch.seconds, start = 0.0, Watch.clock()
            answers[side].append(answerer(item))
            inside[side] += Watch.seconds
            whole[side] += Watch.clock() - start
    quality = application.quality(items, *answers)
    return {"speedup": inside[0] / inside[1], "whole": whole[0] / whole[1], "quality": quality}


def size_of(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def measure(application: Any, script: str, folder: Path, original: Answerer, tool: str, command: str) -> Row:
    row: Row = {}
    with tempfile.TemporaryDirectory() as scratch:
        try:
            start = time.perf_counter()
            if tool == "ctranslate2":
                application.convert_for_ctranslate2(output := Path(scratch))
                load = application.load_ctranslate2
            else:
                output, load = apply(command, script, folder, Path(scratch)), application.load
            row |= {"tool_s": time.perf_counter() - start, "size": size_of(output) / size_of(folder / "models")}
            row |= race(application, original, load(output), items_in(folder / "test"))
            if row["quality"] < application.least:
                raise RuntimeError(f"quality under {application.least}")
        except Exception as fault:  # any failure of a tool or of its output is a result
            row["fault"] = " ".join(str(fault).split())[:200]
    return row


def main(known: dict[str, Application], script: str) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", help="default: all")
    parser.add_argument("--tool", action="append", required=True)
    parser.add_argument(
        "--threads", type=int, default=1, help="for ONNX Runtime. More than 1 are timed by the wall clock."
    )
    parser.add_argument("--json", type=Path, help="write every figure here")
    args = parser.parse_args()
    tools = {label: command or PEERS[label] for label, _, command in (tool.partition("=") for tool in args.tool)}
    Watch.install(args.threads)
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    results: dict[str, dict[str, Row]] = {}
    print(f"{'':<28}" + "".join(f"{figure:>9}" for figure in FIGURES))
    for name in args.names or known:
        application, folder = known[name], args.folder.resolve() / name
        original, results[name] = application.load(folder / "models"), {}
        for tool, command in tools.items():
            if tool == "ctranslate2" and not hasattr(application, "load_ctranslate2"):
                continue
            row = results[name][tool] = measure(application, script, folder, original, tool, command)
            cells = (
                f"{row[figure]:9.{places}f}" if figure in row else f"{'-':>9}" for figure, places in FIGURES.items()
            )
            print(
                f"{f'{name} {tool}':<28}{''.join(cells)}  {'fault: ' * ('fault' in row)}{row.get('fault', '')}",
                flush=True,
            )
            if args.json:
                args.json.write_text(json.dumps(results, indent=1))
    for tool in tools:
        if rows := [each[tool] for each in results.values() if tool in each]:
            mean = statistics.geometric_mean(1 if "fault" in row else row["speedup"] for row in rows)
            print(
                f"{f'OVERALL {tool}':<28}{mean:9.2f} on {len(rows)}, with {sum('fault' in row for row in rows)} faults"
            )


if __name__ == "__main__":
    main(applications.APPLICATIONS, applications.__file__)
