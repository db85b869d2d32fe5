"""The places where a model will run. Each is one folder here, which holds all that is particular to it.

This module imports nothing heavy, so that `--help` is quick.
"""

from __future__ import annotations

import importlib
import pkgutil
from pathlib import Path
from typing import TYPE_CHECKING

from onnxopt.arguments import unknown_name

if TYPE_CHECKING:
    from onnxopt.runtime.backend import Backend

TARGETS = tuple(found.name.replace("_", "-") for found in pkgutil.iter_modules(__path__) if found.ispkg)
BACKENDS = tuple(name for name in TARGETS if Path(__path__[0], name.replace("-", "_"), "backend.py").exists())
"""The targets that have a runtime of their own."""


def backend_named(name: str) -> Backend:
    if name not in BACKENDS:
        raise unknown_name("backend", name, BACKENDS)
    found: Backend = importlib.import_module(f"{__name__}.{name.replace('-', '_')}.backend").BACKEND
    return found
