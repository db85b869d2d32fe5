"""The flags that mean the same in every command. Each gives its value in the form that the commands take."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import click

from onnxopt.arguments import SizeRange, parse_shapes, parse_sweep
from onnxopt.errors import InputError
from onnxopt.targets import DEFAULT, TARGETS

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]
PATH = click.Path(path_type=Path, readable=False)  # the commands say what is wrong with a path


def combine(*options: Decorator) -> Decorator:
    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        for option in reversed(options):
            function = option(function)
        return function

    return decorate


def named_values(
    flag: str, name: str, parse: Callable[[str], Iterable[tuple[str, Any]]], *aliases: str, **settings: Any
) -> Decorator:
    """A repeatable option whose value is the dictionary of the pairs that `parse` finds in each use."""

    def convert(context: click.Context, parameter: click.Parameter, texts: tuple[str, ...]) -> dict[str, Any]:
        try:
            return dict(pair for text in texts for pair in parse(text))
        except InputError as error:
            raise click.BadParameter(str(error)) from error

    return click.option(flag, *aliases, name, multiple=True, callback=convert, **settings)


def names(flag: str, **settings: Any) -> Decorator:
    """A repeatable option of comma-separated names. Its value is None where it is not used."""

    def convert(context: click.Context, parameter: click.Parameter, texts: tuple[str, ...]) -> tuple[str, ...] | None:
        return tuple(name.strip() for text in texts for name in text.split(",") if name.strip()) if texts else None

    return click.option(flag, multiple=True, callback=convert, metavar="NAME,...", **settings)


def _size_or_range(text: str) -> list[tuple[str, int | SizeRange]]:
    name, sizes = parse_sweep(text)
    if isinstance(sizes, SizeRange):
        return [(name, sizes)]
    if len(sizes) != 1:
        raise InputError(f"{text!r} has several sizes. Give one, as in batch=8.")
    return [(name, sizes[0])]


def _bound(text: str) -> list[tuple[str, float]]:
    name, _, least = text.partition("=")
    try:
        return [(name.strip(), float(least))]
    except ValueError:
        raise InputError(f"Cannot read the bound {text!r}. Write it as in cosine=0.995.") from None


def _kind(text: str) -> list[tuple[str, str]]:
    name, _, kind = text.rpartition("=")
    if not name:
        raise InputError(f"Cannot read {text!r}. Write it as OUTPUT=KIND, as in logits=scores.")
    return [(name, kind)]


def _not_negative(context: click.Context, parameter: click.Parameter, number: float | None) -> float | None:
    if number is not None and not 0 <= number < float("inf"):
        raise click.BadParameter("Give a finite number from 0 up.")
    return number


def amount(flag: str, *declarations: str, **settings: Any) -> Decorator:
    return click.option(flag, *declarations, type=float, callback=_not_negative, **settings)


target: Decorator = click.option(
    "--target", type=click.Choice(TARGETS), default=DEFAULT, show_default=True, help="The runtime to optimize for."
)
inputs: Decorator = click.option(
    "--inputs",
    multiple=True,
    type=PATH,
    help="Real inputs: .npz, test_data_set_N or Polygraphy's JSON, or a folder or glob of those. Repeatable.",
)
shapes: Decorator = named_values(
    "--shape", "shapes", parse_shapes, metavar="NAME:1x3x224x224", help="An example shape of an input. Repeatable."
)
dims: Decorator = named_values(
    "--dim",
    "dims",
    _size_or_range,
    metavar="NAME=SIZE",
    help="An example size of a dynamic dimension, or MIN:OPT:MAX. Repeatable.",
)
feeds: Decorator = combine(inputs, shapes, dims)
tolerances: Decorator = combine(
    amount("--rtol", help="Relative tolerance. By default it suits the element type."),
    amount("--atol", help="Absolute tolerance. By default it suits the output's scale."),
)
quality: Decorator = combine(
    named_values(
        "--bound",
        "bounds",
        _bound,
        metavar="MEASURE=LEAST",
        help="The least cosine, agreement or overlap.  [default: 0.99, 0.97 and 0.95; tighter for fp16]",
    ),
    named_values(
        "--kind",
        "kinds",
        _kind,
        metavar="OUTPUT=KIND",
        help="Judge an output as scores, tags, features or labels, or ignore it.",
    ),
)
custom_op_libs: Decorator = click.option(
    "--custom-op-lib", "custom_op_libs", multiple=True, type=PATH, help="ONNX Runtime operators to load. Repeatable."
)
pass_selection: Decorator = combine(
    names("--passes", help="Run only these passes."), names("--skip", help="Leave these passes out.")
)


def given(arguments: dict[str, Any]) -> dict[str, Any]:
    """The options that have a value. The workflow's defaults stand for the others."""
    return {name: value for name, value in arguments.items() if value is not None}
