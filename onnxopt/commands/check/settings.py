"""The keys of a configuration, and what each may hold."""

from __future__ import annotations

import difflib
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

from onnxopt.errors import InputError

FORMAT = 1
Reader = Callable[[Any, str], Any]
"""Validates a value, given with its dotted key, and returns it in its normal form."""


def _expect(description: str, accepts: Callable[[Any], bool]) -> Reader:
    def read(value: Any, key: str) -> Any:
        if not accepts(value):
            raise InputError(f"{key} is {value!r:.60}. Make it {description}.")
        return value

    return read


_text = _expect("a string in quotes", lambda v: isinstance(v, str) and bool(v.strip()) and "\0" not in v)
_flag = _expect("true or false", lambda v: isinstance(v, bool))
_count = _expect("a whole number, 0 or more", lambda v: type(v) is int and v >= 0)
_number = _expect("a number, 0 or more", lambda v: type(v) in (int, float) and 0 <= v < math.inf)
_table = _expect("a table", lambda v: isinstance(v, dict))
_list = _expect("a list such as [1, 3, 224, 224]", lambda v: isinstance(v, list))


def _path(value: Any, key: str) -> str:
    return str(_text(value, key)).strip().replace("\\", "/")


def _several(read: Reader) -> Reader:
    """A list, where a lone item stands for a list of one."""

    def read_all(value: Any, key: str) -> tuple[Any, ...]:
        items = value if isinstance(value, list) else [value]
        return tuple(read(item, f"{key}[{index}]" if len(items) > 1 else key) for index, item in enumerate(items))

    return read_all


def _shape(value: Any, key: str) -> Any:
    return _several(_count)(_list(value, key), key)


def _by_name(read: Reader) -> Reader:
    """A table whose keys are the user's."""
    return lambda value, key: {name: read(item, f"{key}.{name}") for name, item in _table(value, key).items()}


def _record(readers: Mapping[str, Reader]) -> Reader:
    """A table whose keys are ours."""

    def read(value: Any, key: str) -> dict[str, Any]:
        prefix = f"{key}." if key else ""
        for name in _table(value, key or "the configuration"):
            if name not in readers:
                raise InputError(f"{prefix}{name} is not a setting. {_advice(name, readers)}")
        return {name: readers[name](item, prefix + name) for name, item in value.items()}

    return read


def _advice(name: str, known: Collection[str]) -> str:
    if name not in _HOMES and (close := difflib.get_close_matches(name.lower().replace("_", "-"), known, 1)):
        return f"Did you mean {close[0]!r}?"
    return f"Move it to {_HOMES[name]}." if name in _HOMES else f"Choose from {', '.join(known)}."


_TOLERANCE = {"rtol": _number, "atol": _number}
_BUDGET = {"latency-ratio": _number, "nodes": _count, "shuffles": _count, "shuffled-bytes": _count, "kernels": _count}
OPTIMIZE: dict[str, Reader] = {
    "target": _text,
    "processor": _text,
    "passes": _several(_text),
    "skip": _several(_text),
    "plugin": _several(_path),
    "choices": _path,
    "opset": _count,
    "precision": _text,
    "max-error": _number,
    "keep": _several(_text),
    "bound": _by_name(_number),
    "kind": _by_name(_text),
    "fix-shapes": _flag,
    "freeze-defaults": _flag,
    "set-input": _table,
    "outputs": _several(_text),
    "io-layout": _by_name(_text),
    "custom-op-lib": _several(_path),
    "inputs": _several(_path),
    "shape": _by_name(_shape),
    "dim": _by_name(_count),
}
"""The flags of `onnxopt optimize`."""
_OPTIONS: dict[str, Reader] = {
    **OPTIMIZE,
    "tensorrt": _flag,
    **_TOLERANCE,
    "tolerance": _by_name(_record(_TOLERANCE)),
    "budget": _record(_BUDGET),
}
_HOMES = {
    **dict.fromkeys(_BUDGET, "a model's 'budget' table"),
    **dict.fromkeys(_OPTIONS, "a [[model]] or to [defaults]"),
    **dict.fromkeys(("path", "name"), "a [[model]]"),
    **dict.fromkeys(("version", "goldens"), "the top of the configuration"),
}
_TOP = {
    "version": _count,
    "goldens": _path,
    "defaults": _record(_OPTIONS),
    "model": _several(_record({"path": _path, "name": _path, **_OPTIONS})),
}


def validate(table: Any) -> dict[str, Any]:
    """The configuration in its normal form: lists as tuples, and paths with forward slashes."""
    version = table.get("version") if isinstance(table, dict) else None
    if isinstance(version, int) and version > FORMAT:
        raise InputError(f"it has version {version}, and this onnxopt reads version {FORMAT}. Upgrade onnxopt.")
    return dict(_record(_TOP)(table, ""))
