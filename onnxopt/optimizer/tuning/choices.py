"""Tuning's choices as a file, so that the same model can be made again without measuring."""

from __future__ import annotations

import dataclasses
import json
from pathlib import Path

from onnxopt.errors import InputError
from onnxopt.pipeline import Plan
from onnxopt.storage.documents import stored_json, validated
from onnxopt.storage.files import atomic_write

VERSION = 1


@dataclasses.dataclass
class _Stored:
    target: str
    processor: str
    passes: tuple[str, ...] | None
    skip: tuple[str, ...]
    force: tuple[str, ...]
    sizes: dict[str, int]


def save_choices(plan: Plan, path: Path) -> None:
    fields = {name: getattr(plan, name) for name in ("target", "processor", "passes", "skip", "force")}
    with atomic_write(path) as stream:
        stream.write(json.dumps({"version": VERSION, **fields, "sizes": dict(plan.sizes)}, indent=2).encode() + b"\n")


def load_choices(path: Path, asked: Plan) -> Plan:
    """The stored plan, less the passes that `asked` skips."""
    with stored_json(path, "version", VERSION, "Run with --tune to make it.") as document:
        plan = Plan(**vars(validated(_Stored, document)))
        if min(plan.sizes.values(), default=0) < 0:
            raise ValueError("a size is negative")
    if asked.target not in (plan.target, Plan.target) or asked.passes not in (plan.passes, None):
        raise InputError(f"{path} was tuned for other passes or for the target {plan.target}. Tune again.")
    return dataclasses.replace(plan, skip=(*plan.skip, *asked.skip))
