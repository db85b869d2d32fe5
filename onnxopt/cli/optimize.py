"""onnxopt optimize"""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import click

from onnxopt.cli import options, reports
from onnxopt.cli.console import Console, command, remark


def _model_and_subject(model: Path | None, explain: str | None) -> tuple[Path, bool | str]:
    """In `optimize --explain m.onnx`, click takes the model for the flag's value. With no value, that is ""."""
    if model is not None:
        return model, explain or explain is not None
    if explain and (explain.lower().endswith(".onnx") or os.path.isfile(explain)):
        return Path(explain), True
    raise click.MissingParameter(param_type="argument", param_hint="'MODEL'")


@command
@click.argument("model", type=options.PATH, required=False, metavar="MODEL")
@click.option("-o", "--output", type=options.PATH, help="Where to save the result.  [default: NAME.opt.onnx]")
@options.flags()
@click.option("--strict", is_flag=True, help="Exit 1 if the result is not verified, does not build or lost a rewrite.")
@click.option(
    "--explain",
    is_flag=False,
    flag_value="",
    metavar="[NAME]",
    help="List the rewrites, or tell what was done and refused for one node or pass.",
)
@reports.html
def optimize(
    console: Console,
    model: Path | None,
    output: Path | None,
    explain: str | None,
    strict: bool,
    report: Path | None,
    **arguments: Any,
) -> int:
    """Rewrite MODEL, verify the result and save it."""
    model, subject = _model_and_subject(model, explain)

    from onnxopt.commands.optimize import optimize
    from onnxopt.report.optimize import report as optimize_report

    output = output or model.parent / f"{model.name.removesuffix('.onnx')}.opt.onnx"
    result = optimize(model, output, explain=subject, progress=console.progress, **options.given(arguments))
    reports.write_optimize(report, result, arguments, console.progress)
    console.warn(result.warnings)
    console.show(result, optimize_report)
    if strict and result.strict_failures:
        remark(f"--strict fails, because {', and '.join(result.strict_failures)}.")
        return 1
    return 0


# `make help` writes this list from the passes' declarations, which are too slow to import for `--help`.
optimize.epilog = "\b\nPasses:\n" + Path(__file__).with_name("passes.txt").read_text(encoding="utf-8")
