"""Reports that go to files."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from onnxopt.cli.options import PATH, Decorator
from onnxopt.errors import OnnxoptError

if TYPE_CHECKING:
    from onnxopt.commands.bench import BenchResult
    from onnxopt.commands.check.results import CheckResult
    from onnxopt.optimizer import OptimizeResult


def _usable(context: click.Context, parameter: click.Parameter, path: Path | None) -> Path | None:
    """Refuse before the work is done. `--report model.onnx` is a slip that would cost a model."""
    if path and (os.path.isdir(path) or path.suffix.lower() in (".onnx", ".data", ".npz", ".toml")):
        raise click.BadParameter(f"{path} is a folder or names another kind of file. Give a file for the report.")
    return path


def file_option(*declarations: str, **settings: Any) -> Decorator:
    return click.option(*declarations, type=PATH, metavar="FILE", callback=_usable, **settings)


html = file_option("--report", help="Write the result as one self-contained HTML page.")


def write(path: Path | None, render: Callable[[], str]) -> None:
    if path:
        from onnxopt.storage.files import atomic_write

        with contextlib.suppress(OSError):  # writing says what is wrong
            path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as stream:
            stream.write(render().encode())


def write_check(path: Path | None, result: CheckResult) -> None:
    if path:
        from onnxopt.report.html import check_page

        write(path, lambda: check_page(result))


def write_bench(path: Path | None, result: BenchResult) -> None:
    if path:
        from onnxopt.report.html import bench_page

        write(path, lambda: bench_page(result))


def write_optimize(
    path: Path | None, result: OptimizeResult, arguments: Mapping[str, Any], progress: Callable[[str], None]
) -> None:
    """The page also times the input against the output, if both are still there and take the same feeds."""
    if path:
        from onnxopt.commands.bench import bench
        from onnxopt.data.files import read_feeds
        from onnxopt.data.interface import input_specs
        from onnxopt.graph import load
        from onnxopt.report.html import optimize_page

        measured, reshaped = (
            None,
            any(arguments[name] for name in ("set_inputs", "outputs", "io_layouts", "convert_io")),
        )
        if result.input and result.output and not reshaped and not result.input.samefile(result.output):
            feeding = {name: arguments[name] for name in ("inputs", "shapes", "dims", "rtol", "atol", "custom_op_libs")}
            if result.quantization:  # its samples are too many to time each
                samples = read_feeds(arguments["inputs"], input_specs(load(result.input)))
                feeding["inputs"] = next(samples)
            with contextlib.suppress(OnnxoptError):  # the page says already why a model cannot be run
                measured = bench([result.input, result.output], progress=progress, **feeding)
        write(path, lambda: optimize_page(result, measured))
