"""Users' GraphSurgeon functions, run as passes."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import onnx

from onnxopt import graph
from onnxopt.errors import InputError

_PARTS = ("node", "input", "output", "value_info", "initializer", "sparse_initializer")


class Plugin(NamedTuple):
    name: str
    function: Callable[[Any], Any]
    """Edits a GraphSurgeon graph in place, or returns another."""


def load_plugin(plugin: str | Callable[[Any], Any]) -> Plugin:
    """From a function, or from FILE.py:FUNCTION."""
    if callable(plugin):
        return Plugin(f"plugin:{getattr(plugin, '__name__', type(plugin).__name__)}", plugin)
    file, _, name = plugin.rpartition(":")
    spec = importlib.util.spec_from_file_location(f"onnxopt_plugin_{Path(file).stem}", file)
    if not spec or not spec.loader or not Path(file).is_file():
        raise InputError(f"The plugin {plugin!r} names no Python file. Write it as FILE.py:FUNCTION.")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            spec.loader.exec_module(module)
    except Exception as error:
        raise InputError(f"Cannot import the plugin {file}: {type(error).__name__}: {error}") from error
    if not callable(function := getattr(module, name, None)):
        raise InputError(f"{file} has no function named {name!r}. Check the name.")
    return Plugin(f"plugin:{name}", function)


def apply_plugin(model: graph.Model, plugin: Plugin) -> graph.Model:
    """GraphSurgeon loses metadata and some types, so only what the plugin has changed is taken from its result."""
    import onnx_graphsurgeon as gs

    export = functools.partial(gs.export_onnx, do_type_check=False)
    original = graph.to_proto(model)
    with contextlib.redirect_stdout(sys.stderr):  # standard output is for results
        surgery = gs.import_onnx(original)
        untouched = export(surgery)
        try:
            returned = plugin.function(surgery)
            edited = export(returned if isinstance(returned, gs.Graph) else surgery)
        except Exception as error:
            raise InputError(f"The {plugin.name} failed with {type(error).__name__}: {error}") from error
    for part in _PARTS:
        _merge(*(getattr(proto.graph, part) for proto in (original, untouched, edited)))
    _merge(original.functions, untouched.functions, edited.functions)
    _merge(original.opset_import, untouched.opset_import, edited.opset_import)
    return dataclasses.replace(graph.from_proto(original), path=model.path, data_files=model.data_files)


def _merge(original: Any, untouched: Any, edited: Any) -> None:
    """Make the original list like the edited one, but keep its own version of each entry that was not edited."""
    own, before = ({_key(entry): entry for entry in entries} for entries in (original, untouched))
    merged = [own.get(_key(entry), entry) if before.get(_key(entry)) == entry else entry for entry in edited]
    after = set(map(_key, edited))
    merged += [entry for key, entry in own.items() if key not in before and key not in after]
    count = len(original)
    original.extend(merged)
    del original[:count]


def _key(entry: Any) -> object:
    match entry:
        case onnx.NodeProto():
            return tuple(entry.output)
        case onnx.SparseTensorProto():
            return entry.values.name
        case onnx.OperatorSetIdProto():
            return entry.domain
        case onnx.FunctionProto():
            return entry.domain, entry.name
    return entry.name
