"""A configured model's session, and its optimization with the configured options."""

from __future__ import annotations

from typing import Any

from onnxopt.analysis.cost.processors import PORTABLE
from onnxopt.commands.check.config import Entry, locate
from onnxopt.optimizer.results import OptimizeResult
from onnxopt.optimizer.run import run
from onnxopt.options import FLAGS, Options
from onnxopt.runtime.isolation import Progress
from onnxopt.session import Session
from onnxopt.session.interface import Changes


def options_of(entry: Entry) -> Options:
    """The caller compares the outputs, so a wrong pass must show, and is not left out.

    The processor is by default not this machine's, so that the figures hold on all.
    """
    given: dict[str, Any] = {"processor": PORTABLE, "verify": False, "recover": False}
    for name, flag in FLAGS.items():
        if flag.key and flag.key in entry.settings:
            value = entry.settings[flag.key]
            if flag.kind == "path":
                value = locate(entry.root, value)
            elif flag.kind == "paths":
                value = [locate(entry.root, path) for path in value]
            elif name == "plugins":
                value = [str(entry.root / plugin) for plugin in value]
            given[name] = value
    return Options(**given)


def session_of(entry: Entry, progress: Progress | None) -> Session:
    """Its file has the changes to the interface that the options ask for, so that both models take the same inputs."""
    options = options_of(entry)
    return Session(entry.path, options, Changes.of(options), progress)


def optimize_entry(entry: Entry, session: Session) -> OptimizeResult:
    """The result is saved in the scratch folder."""
    return run(session, options_of(entry), session.new_folder() / "optimized.onnx")
