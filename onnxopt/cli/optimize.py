"""onnxopt optimize"""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

import click

from onnxopt.arguments import parse_order
from onnxopt.cli import options, reports, tensorrt_options
from onnxopt.cli.console import Console, command, remark
from onnxopt.errors import InputError


def _assignment(text: str) -> list[tuple[str, Any]]:
    name, equals, value = text.partition("=")
    if not name or not equals:
        raise InputError(f"Cannot read {text!r}. Write it as NAME=VALUE, as in rate=16000 or scales=[1,2].")
    try:
        return [(name, json.loads({"True": "true", "False": "false"}.get(value, value)))]
    except (ValueError, RecursionError):
        return [(name, value)]


def _layout(text: str) -> list[tuple[str, tuple[int, ...]]]:
    name, _, order = text.rpartition(":")
    if not name:
        raise InputError(f"Cannot read the layout {text!r}. Write it as NAME:0,2,3,1 or NAME:nhwc.")
    return [(name, parse_order(order))]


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
@options.target
@click.option(
    "--processor", metavar="avx512|avx2|other", help="The CPU to plan for, in place of measuring on this machine."
)
@options.pass_selection
@click.option("--plugin", "plugins", multiple=True, metavar="FILE.py:FUNCTION", help="A GraphSurgeon function to run.")
@click.option("--opset", type=int, help="Convert the model to this opset first.")
@options.feeds
@click.option("--fix-shapes", is_flag=True, help="Write the example sizes into the model.")
@click.option("--freeze-defaults", is_flag=True, help="Treat inputs that have defaults as constants.")
@options.named_values(
    "--set-input", "set_inputs", _assignment, metavar="NAME=VALUE", help="Pin an input to a constant."
)
@options.names("--outputs", help="Cut the model down to these values.")
@options.named_values(
    "--io-layout", "io_layouts", _layout, metavar="NAME:ORDER", help="An input's or output's order: nhwc or 0,2,3,1."
)
@tensorrt_options.any_precision
@click.option("--tune", is_flag=True, help="Measure the optional rewrites in the real runtime, and keep the best.")
@options.amount("--budget", metavar="SECONDS", help="How long to tune.  [default: 300]")
@click.option("--choices", type=options.PATH, help="With --tune, save the choices here; without, replay them.")
@click.option("--verify/--no-verify", default=True, help="Compare with the original in ONNX Runtime.  [default: on]")
@click.option("--strict", is_flag=True, help="Exit 1 if the result is not verified, does not build or lost a rewrite.")
@click.option(
    "--explain",
    is_flag=False,
    flag_value="",
    metavar="[NAME]",
    help="List the rewrites, or tell what was done and refused for one node or pass.",
)
@options.tolerances
@options.custom_op_libs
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

    from onnxopt.optimizer import optimize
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
