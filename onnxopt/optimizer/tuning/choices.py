"""Tuning's choices as a file, so that the same model can be made again without measuring."""

from __future__ import annotations

import dataclasses
import json
from pathlib import Path

from onnxopt.errors import InputError
from onnxopt.pipeline import Plan
from onnxopt.storage.documents import names, stored_json, typed, typed_table
from onnxopt.storage.files import atomic_write

VERSION = 1


def save_choices(plan: Plan, path: Path) -> None:
    fields = {name: getattr(plan, name) for name in ("target", "processor", "passes", "skip", "force")}
    with atomic_write(path) as stream:
        stream.write(json.dumps({"version": VERSION, **fields, "sizes": dict(plan.sizes)}, indent=2).encode() + b"\n")


def load_choices(path: Path, asked: Plan) -> Plan:
    """The stored plan, less the passes that `asked` skips."""
    with stored_json(path, "version", VERSION, "Run with --tune to make it.") as stored:
        plan = Plan(
            target=typed(stored, "target", str),
            passes=None if stored["passes"] is None else names(stored, "passes"),
            skip=names(stored, "skip"),
            sizes=typed_table(stored, "sizes", int),
            force=names(stored, "force"),
            processor=typed(stored, "processor", str),
        )
        if min(plan.sizes.values(), default=0) < 0:
            raise ValueError("a size is negative")
    if asked.target not in (plan.target, Plan.target) or asked.passes not in (plan.passes, None):
        raise InputError(f"{path} was tuned for other passes or for the target {plan.target}. Tune again.")
    return dataclasses.replace(plan, skip=(*plan.skip, *asked.skip))
