"""The flags of precision and of TensorRT's builder, which several commands share."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import click

from onnxopt.cli import options
from onnxopt.runtime.sizes import parse_dim, parse_shape
from onnxopt.runtime.tensorrt.options import EngineOptions


def _capability(context: click.Context, parameter: click.Parameter, text: str | None) -> int | None:
    if text is None:
        return None
    digits = text.lower().removeprefix("sm").lstrip("_").replace(".", "", 1)
    if not (digits.isascii() and digits.isdigit() and 2 <= len(digits.lstrip("0")) <= 3):
        raise click.BadParameter("Write it as 8.9, 89 or sm89.")
    return int(digits)


def _shapes(flag: str, name: str, which: str, *aliases: str) -> options.Decorator:
    return options.named_values(
        flag,
        name,
        parse_shape,
        *aliases,
        metavar="NAME:1x3x224x224",
        help=f"The {which} shape of an input. Repeatable.",
    )


inner_precision = options.combine(
    click.option(
        "--precision",
        type=click.Choice(("fp32", "fp16", "bf16")),
        default="fp32",
        help="Write mixed precision into the graph. What would overflow stays in fp32.",
    ),
    options.amount("--max-error", help="Keep enough nodes in fp32 for this error, relative to each output's scale."),
)
precision = options.combine(
    inner_precision,
    click.option("--convert-io", is_flag=True, help="Give the fp32 inputs and outputs the 16-bit type too."),
)
dim_ranges = options.named_values(
    "--dim",
    "dims",
    functools.partial(parse_dim, separator=":"),
    metavar="NAME=MIN:OPT:MAX",
    help="The sizes of a dynamic dimension, or its one size. Repeatable.",
)
profile = options.combine(
    options.inputs,
    _shapes("--opt-shape", "shapes", "typical", "--shape"),
    _shapes("--min-shape", "min_shapes", "least"),
    _shapes("--max-shape", "max_shapes", "greatest"),
    dim_ranges,
)
_builder = options.combine(
    click.option("--workspace", "workspace_mb", type=int, metavar="MB", help="The most scratch memory for a layer."),
    click.option("--opt-level", "optimization_level", type=int, metavar="0-5", help="How hard TensorRT searches."),
    click.option("--tf32/--no-tf32", default=True, help="Let fp32 products round their operands to TF32 (default)."),
    click.option(
        "--compute-capability",
        callback=_capability,
        metavar="8.9",
        help="The GPU to build for. By default this machine's, or 8.9.",
    ),
    click.option("--plugin-lib", "plugins", multiple=True, type=options.PATH, help="A plugin library. Repeatable."),
    click.option("--timing-cache", type=options.PATH, help="Read and update this timing cache (classic TensorRT)."),
    click.option("--cache/--no-cache", default=True, help="Reuse engines that were built before (default)."),
    click.option(
        "--build-timeout",
        "timeout_s",
        type=float,
        default=EngineOptions.timeout_s,
        metavar="SECONDS",
        help="Stop a builder that shows no progress for this long.",
    ),
)


def engine(function: Callable[..., Any]) -> Callable[..., Any]:
    """The builder's flags, which reach the command as one `engine_options`."""

    @functools.wraps(function)
    def gathered(*args: Any, **settings: Any) -> Any:
        own = {field.name: settings.pop(field.name) for field in dataclasses.fields(EngineOptions)}
        return function(*args, engine_options=EngineOptions(**own), **settings)

    return _builder(gathered)
