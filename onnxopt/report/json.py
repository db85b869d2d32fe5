"""Result objects as JSON."""

from __future__ import annotations

import dataclasses
import json
import math
import os
from collections.abc import Mapping
from typing import Any

SCHEMA = 1
"""Rises only when a field changes its meaning or goes away. New fields may appear at any time."""


def dumps(result: object) -> str:
    """One object: the schema number, then the result's fields."""
    return json.dumps({"schema": SCHEMA, **jsonable(result)}, indent=2)


def jsonable(value: Any) -> Any:
    """Plain data. A dataclass gives its fields but those with repr=False, and its public properties.

    JSON has no NaN or infinity, so those become null.
    """
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value) if field.repr]
        names += [name for name, member in vars(type(value)).items() if isinstance(member, property)]
        return {name: jsonable(getattr(value, name)) for name in names if not name.startswith("_")}
    if isinstance(value, Mapping):
        return {str(key): jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [jsonable(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if hasattr(value, "tolist"):
        return jsonable(value.tolist())
    return value if value is None or isinstance(value, int | str) else str(value)
