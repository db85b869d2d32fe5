"""Ties the inputs that count things to the sizes that they count: positions, masks, lengths and flags."""

from __future__ import annotations

import difflib
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from onnxopt.data.size_inputs import SizeUse
from onnxopt.data.specs import InputSpec
from onnxopt.sizing import Role, SizeSpace, input_space
from onnxopt.symbolic import Dim, symbol

_SIDES = (48, 64)
_BOUNDS = (1, 2, 9, 12)  # as of a box: the starts, and then the ends


def declared_space(specs: Sequence[InputSpec]) -> SizeSpace:
    """What can be said of the sizes without the graph."""
    return input_space({spec.name: tuple(map(_dim, spec.shape or ())) for spec in specs})


def with_meaning(specs: Sequence[InputSpec], space: SizeSpace) -> list[InputSpec]:
    return [_meaningful(spec, specs, space) for spec in specs]


def _dim(declared: int | str) -> Dim:
    return declared if isinstance(declared, int) else symbol(declared)


def _first(space: SizeSpace, role: Role, otherwise: int) -> Dim:
    return next(map(symbol, space.with_role(role)), otherwise)


def _meaningful(spec: InputSpec, specs: Sequence[InputSpec], space: SizeSpace) -> InputSpec:
    past = _first(space, Role.PAST, 0)
    if spec.name in space.flags:
        return replace(spec, example=np.array(space.flags[spec.name]))
    if spec.size_use:
        return replace(spec, elements=_sizes_held(spec, specs))
    if spec.role == "positions":
        return replace(spec, count=past)
    if spec.role == "mask" and spec.shape and past != 0 and spec.shape[-1] in space.definitions:
        return replace(spec, count=past)
    if spec.role == "length":
        counted = _of_cache(spec.name.lower(), past, _first(space, Role.NEW, 1)) if past != 0 else None
        return replace(spec, role="fill", count=counted) if counted else replace(spec, count=_valid(spec, specs, space))
    return spec


def _sizes_held(spec: InputSpec, specs: Sequence[InputSpec]) -> tuple[Dim, ...]:
    """A height and a width are those of the model's image, if it has one. A factor is 2, for the last two axes."""
    length = int(spec.shape[-1]) if spec.shape else 1
    if spec.size_use is SizeUse.BOUNDS:
        return _BOUNDS
    if spec.size_use is SizeUse.FACTOR:
        return (*[1] * (length - 2), 2, 2)
    image = next((other.shape for other in specs if other.shape and len(other.shape) > 2 and not other.is_sequence), ())
    if len(image) == length > 2:
        return tuple(map(_dim, image))
    is_channels_last = bool(image) and image[-1] in (1, 3, 4) and image[1] not in (1, 3, 4)
    sides = (image[-3:-1] if is_channels_last else image[-2:]) or _SIDES
    return tuple(map(_dim, sides[-length:]))


def _of_cache(name: str, past: Dim, new: Dim) -> Dim | None:
    """`seqlens_k` is ONNX Runtime's name for the last position."""
    meanings = {"past": past, "cache": past, "total": past + new, "seqlens_k": past + new - 1}
    return next((count for word, count in meanings.items() if word in name), None)


def _valid(lengths: InputSpec, specs: Sequence[InputSpec], space: SizeSpace) -> Dim:
    """The dynamic length of the input whose name is most like this one's. If none has one, its second size."""
    found: list[tuple[bool, int, Dim]] = []
    for spec in specs:
        if spec.role != "length" and spec.shape:
            dynamic = [dim for dim in spec.shape if isinstance(dim, str) and space.roles.get(dim) is not Role.BATCH]
            likeness = difflib.SequenceMatcher(a=spec.name, b=lengths.name).find_longest_match().size
            found += [(bool(dynamic), likeness, _dim(dim)) for dim in dynamic[:1] or spec.shape[1:2]]
    return max(found, key=lambda each: each[:2], default=(False, 0, 1))[2]
