"""Inputs whose axes share a name, and yet are to have sizes of their own."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from onnxopt.arguments import axis_label
from onnxopt.data.specs import InputSpec, fits


def _dynamic_axes(spec: InputSpec) -> Iterator[tuple[int, str]]:
    for axis, dim in enumerate(() if spec.is_sequence else spec.shape or ()):
        if isinstance(dim, str):
            yield axis, dim


def symbols_by_label(specs: Sequence[InputSpec]) -> dict[str, str]:
    """The symbol of each dynamic axis of the tensor inputs."""
    return {axis_label(spec.name, axis): dim for spec in specs for axis, dim in _dynamic_axes(spec)}


def differing_axes(specs: Sequence[InputSpec], examples: Iterable[Mapping[str, Sequence[int]]]) -> set[str]:
    """The labels of the axes that some example's shapes give another size than the first axis of their name.

    Where the axes of a name differ, one that the example leaves out cannot be told to follow the first.
    """
    symbols, found = symbols_by_label(specs), set()
    for shapes in examples:
        given = [spec for spec in specs if spec.name in shapes and fits(spec, shapes[spec.name])]
        sizes = {axis_label(s.name, axis): shapes[s.name][axis] for s in given for axis, _ in _dynamic_axes(s)}
        first: dict[str, int] = {}
        differing = {label for label, size in sizes.items() if first.setdefault(symbols[label], size) != size}
        names = {symbols[label] for label in differing}
        found |= differing | {label for label, name in symbols.items() if name in names and label not in sizes}
    return found


def untied(specs: Sequence[InputSpec], labels: Collection[str]) -> list[InputSpec]:
    """The inputs, with these axes called by their labels. A size for the declared name still goes to them too."""
    result = []
    for spec in specs:
        shape, aliases = list(spec.shape or ()), dict(spec.aliases)
        for axis, name in _dynamic_axes(spec):
            if (label := axis_label(spec.name, axis)) in labels and label != name:
                shape[axis], aliases[label] = label, name
        result.append(spec if aliases == spec.aliases else replace(spec, shape=tuple(shape), aliases=aliases))
    return result
