"""Tuning's choices as a file, so that the same model can be made again without measuring."""

from __future__ import annotations

import dataclasses
import json
from pathlib import Path

from onnxopt.errors import InputError
from onnxopt.graph import atomic_write
from onnxopt.passes.pipeline import Plan

VERSION = 1


def save_choices(plan: Plan, path: Path) -> None:
    fields = {name: getattr(plan, name) for name in ("target", "processor", "passes", "skip", "force")}
    with atomic_write(path) as stream:
        stream.write(json.dumps({"version": VERSION, **fields, "sizes": dict(plan.sizes)}, indent=2).encode() + b"\n")


def load_choices(path: Path, asked: Plan) -> Plan:
    """The stored plan, less the passes that `asked` skips."""
    try:
        stored = json.loads(path.read_bytes())
        if stored["version"] > VERSION:
            raise InputError(f"{path} has version {stored['version']}, and this onnxopt reads {VERSION}. Upgrade it.")
        passes = None if stored["passes"] is None else tuple(stored["passes"])
        skip, force = tuple(stored["skip"]), tuple(stored["force"])
        plan = Plan(stored["target"], passes, skip, dict(stored["sizes"]), force, stored["processor"])
        if not all(type(size) is int and size >= 0 for size in plan.sizes.values()):
            raise ValueError
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Run with --tune to make it.") from error
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise InputError(f"{path} is not a file of tuning choices. Run with --tune to make it again.") from error
    if asked.target not in (plan.target, Plan.target) or asked.passes not in (plan.passes, None):
        raise InputError(f"{path} was tuned for other passes or for the target {plan.target}. Tune again.")
    return dataclasses.replace(plan, skip=(*plan.skip, *asked.skip))
