"""Reads the definitions from their files."""

from __future__ import annotations

import functools
from importlib import resources

import onnx.parser
from onnx import FunctionProto

from onnxopt.graph.reader import operator_name

HELPER = "def::"
"""Starts the names of what only definitions may call."""
_EMPTY_MODEL = '<ir_version: 10, opset_import: ["" : 21]> library () => () {}\n'


@functools.cache
def library() -> dict[str, FunctionProto]:
    """Every function, under the `op` of a node that calls it."""
    files = (file for file in resources.files("onnxopt.ops.definitions").iterdir() if file.name.endswith(".onnxtxt"))
    models = (onnx.parser.parse_model(_EMPTY_MODEL + file.read_text(encoding="utf-8")) for file in files)
    return {operator_name(f.domain, f.name): f for model in models for f in model.functions}


def is_defined(op: str) -> bool:
    """Whether an operator has a definition, which need not cover every call of it."""
    return op in library() and not op.startswith(HELPER)
