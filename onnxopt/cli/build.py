"""onnxopt build."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from onnxopt.cli import options, tensorrt_options
from onnxopt.cli.console import Console, command


@command
@click.argument("model", type=options.PATH)
@click.option("-o", "--output", type=options.PATH, help="Where to write the engine. By default NAME.engine.")
@tensorrt_options.profile
@tensorrt_options.further_profiles
@tensorrt_options.half_precision
@options.flags("max_error", "convert_io")
@tensorrt_options.engine
@click.option("--save", type=options.PATH, metavar="FOLDER", help="Keep the smallest subgraph that fails to build.")
def build(console: Console, model: Path, output: Path | None, **settings: Any) -> int:
    """Build a TensorRT engine and summarize its kernels.

    With the rtx extra this needs no GPU. The model is built as it is, so optimize it with --target tensorrt first.
    If it does not build, all its blockers are listed, or else the smallest subgraph that fails. The exit status is 1.
    """
    from onnxopt.commands import build as workflow
    from onnxopt.report.tensorrt import build_report

    result = workflow.build(
        model, output or model.parent / f"{model.stem}.engine", progress=console.progress, **settings
    )
    console.warn(result.warnings)
    console.show(result, build_report)
    return 0 if result.built else 1
