"""The command line. A command parses, calls a workflow and renders; it imports the last two only when it runs."""

from __future__ import annotations

import importlib.util

import click

COMMANDS = ("optimize", "bench", "build", "compare", "inspect", "partition", "check")
"""Each is the function of that name in the module of that name."""


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS or not importlib.util.find_spec(f"{__name__}.{cmd_name}"):
            return None
        command: click.Command = getattr(importlib.import_module(f"{__name__}.{cmd_name}"), cmd_name)
        return command


@click.group("onnxopt", _Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="onnxopt", prog_name="onnxopt")
def main() -> None:
    """Make ONNX models measurably faster, never change their meaning, and show both.

    Exit status: 0 done, 1 a check failed, 2 bad usage or input, 3 a backend is not available.
    """
