"""Records what a release documents and stores, for test_promises.py to check later code against.

Run it with that release's checkout on the path: PYTHONPATH=path/to/release python tests/releases/record.py NUMBER
"""

import dataclasses
import inspect
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx

import onnxopt
from onnxopt.cli import main
from onnxopt.pipeline.catalog import PASSES

MODEL = """<ir_version: 9, opset_import: ["" : 18]>
net (float[None, 3] x) => (float[None, 3] y) <float[3, 3] w = {1, 2, 3, 4, 5, 6, 7, 8, 9}> {
    product = MatMul (x, w) columns = Transpose (product) active = Sigmoid (columns) rows = Transpose (active)
    outside = Sin (rows) scaled = Mul (outside, x) y = Tanh (scaled)
}"""
CONFIG = """\
version = 1\r
goldens = "goldens"\r
\r
[defaults]  # for modèles\r
tensorrt = false\r
\r
[[model]]\r
path = ".\\net.onnx"\r
name = "sized"\r
dim = { None = 4 }\r
tolerance.y = { atol = 1e-4 }\r
budget = { nodes = 20 }\r
"""
COMMANDS = {
    "optimize": "optimize net.onnx -o {scratch}/out.onnx --precision fp16 --tune --budget 0",
    "bench": "bench net.onnx --backend ort-cpu --seconds 0 --profile",
    "compare": "compare net.onnx net.onnx",
    "inspect": "inspect net.onnx",
    "check": "check",
    "build": "build net.onnx -o {scratch}/engine --dim None=2",
    "partition": "partition net.onnx -o {scratch}/chain --exclude Sin --min-size 1",
}


USERS_KEYS = re.compile(r"\.(\w*sizes(\[\])?|operators|opsets|kernels|time_shares|shapes|inputs|outputs)\.")
"""What follows one of these is the name of a dimension, an operator or a tensor."""


def parameters(function):
    """Each parameter's name. One that is keyword-only has a * before it, and an optional one a = after it."""
    marks = {inspect.Parameter.KEYWORD_ONLY: "*", inspect.Parameter.VAR_POSITIONAL: "..."}
    return [
        marks.get(each.kind, "") + each.name + ("" if each.default is each.empty else "=")
        for each in inspect.signature(function).parameters.values()
    ]


def surface():
    """The public functions' parameters, the results' fields, each command's flags and choices, and the passes."""
    members = {name: getattr(onnxopt, name) for name in onnxopt.__all__}
    results = {name: sorted(fields_of(each)) for name, each in members.items() if name.endswith("Result")}
    functions = {name: parameters(each) for name, each in members.items() if not name.endswith(("Result", "Error"))}
    flags = {name: list(flags_of(command)) for name, command in main.commands.items()}
    return {"names": sorted(members), "parameters": functions, "fields": results, "flags": flags, "passes": [*PASSES]}


def flags_of(command):
    for parameter in command.params:
        for flag in (*parameter.opts, *parameter.secondary_opts):
            if flag.startswith("-") and not parameter.hidden:
                yield flag
                yield from (f"{flag}={choice}" for choice in getattr(parameter.type, "choices", ()))


def fields_of(result):
    names = {*(field.name for field in dataclasses.fields(result)), *vars(result)}
    return {name for name in names if not name.startswith("_")}


def json_paths(value, path=""):
    """Each field, with its JSON type unless it is null."""
    if isinstance(value, dict):
        return {found for key, item in value.items() for found in json_paths(item, f"{path}.{key}")}
    if isinstance(value, list):
        return {f"{path}: list"}.union(*(json_paths(item, f"{path}[]") for item in value))
    kind = "number" if type(value) in (int, float) else type(value).__name__
    return {path if value is None else f"{path}: {kind}"}


def documented(offered, manual):
    """Leave out the fields that the manual does not name in code."""
    words = set(re.findall(r"\w+", " ".join(re.findall(r"```.*?```|`.*?`", manual, re.DOTALL))))

    def is_shown(path):
        return not USERS_KEYS.search(path) and set(re.findall(r"\w+", path.partition(":")[0])) <= words

    shown = {
        part: {name: list(filter(is_shown, paths)) for name, paths in offered[part].items()}
        for part in ("fields", "json")
    }
    return offered | shown


def save(offered, path):
    """With one list to a line."""
    text = re.sub(r"\n +(?=\"[^\n]*\",?\n|\])", " ", json.dumps(offered, indent=1))
    path.write_text(text + "\n")


def run(command):
    return subprocess.run(
        [sys.executable, "-m", "onnxopt", *command.split()], check=True, stdout=subprocess.PIPE
    ).stdout


def record(folder):
    folder.mkdir()
    os.chdir(folder)
    onnx.save(onnx.parser.parse_model(MODEL), "net.onnx")
    np.savez("feed.npz", x=np.linspace(-1, 1, 6, dtype="f").reshape(2, 3))
    Path("onnxopt.toml").write_bytes(CONFIG.encode("cp1252"))
    run("check --update")
    run("check --update net.onnx --inputs feed.npz --target ort-cpu")
    run("optimize net.onnx -o tuned.onnx --target ort-cpu --dim None=4 --tune --budget 0 --choices choices.json")
    run("partition net.onnx -o chain --exclude Sin --min-size 1 --dim None=2")
    for engine in Path("chain").glob("*.engine"):  # they are large, and only their own TensorRT reads them
        engine.unlink()
    with tempfile.TemporaryDirectory() as scratch:
        printed = {name: run(f"{line.format(scratch=scratch)} --json") for name, line in COMMANDS.items()}
    fields = {name: sorted(json_paths(json.loads(text))) for name, text in printed.items()}
    pages = Path(onnxopt.__file__).parent.with_name("docs").glob("*.md")
    manual = "\n".join(page.read_text("utf-8") for page in pages)
    save(documented(surface() | {"json": fields}, manual), Path("offered.json"))


if __name__ == "__main__":
    record(Path(__file__).resolve().with_name(sys.argv[1]))
