"""Makes up samples: seeded random data, and values that mean something where an input's role is known."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnxopt.data import Feed
from onnxopt.data.specs import InputSpec, sizes_of
from onnxopt.errors import InputError
from onnxopt.sizing import Sizes, size_of
from onnxopt.sizing.constraints import names_in

MAX_GENERATED_BYTES = 1 << 30


def generate(specs: Sequence[InputSpec], sizes: Sizes, seed: int = 0, like: Feed | None = None) -> dict[str, Any]:
    """A sample at these sizes: `like`, repeated or cut to fit, or else seeded random values.

    Inputs with defaults are left out for seed 0, and fed otherwise, so that two samples show both ways.
    """
    rng, feed = np.random.default_rng(seed), {}
    fed = [s for s in specs if (s.name in like if like else not s.is_optional or (seed and s.example is not None))]
    shapes = {s.name: [d if isinstance(d, int) else sizes.get(d, 1) for d in s.shape or ()] for s in fed}
    total = sum(math.prod(n or 1 for n in shapes[s.name]) * max(s.dtype.itemsize if s.dtype else 0, 4) for s in fed)
    if total > MAX_GENERATED_BYTES:
        raise InputError(
            f"Inputs of these sizes would take {total / 2**30:.3g} GiB, and onnxopt generates "
            f"{MAX_GENERATED_BYTES >> 30} GiB at most. Give smaller sizes."
        )
    changed = {name for name, size in sizes_of(specs, like).items() if sizes.get(name) != size} if like else set()
    for spec in fed:
        if like and not _is_outdated(spec, changed):
            is_tensor = spec.shape is not None and isinstance(like[spec.name], np.ndarray)
            feed[spec.name] = _resized(like[spec.name], shapes[spec.name]) if is_tensor else like[spec.name]
        elif spec.is_sequence and not spec.map:
            feed[spec.name] = [_made_up(spec, shapes[spec.name], sizes, rng) for _ in range(2)]
        else:
            feed[spec.name] = _made_up(spec, [2, 3] if spec.shape is None else shapes[spec.name], sizes, rng)
    return feed


def _is_outdated(spec: InputSpec, changed: set[str]) -> bool:
    """Whether an input counts something whose size has changed, so that its old values would be wrong."""
    if spec.count is None or spec.shape is None:
        return False
    counted = names_in(spec.count).union(map(str, spec.shape[-1:] if spec.role in ("mask", "positions") else ()))
    return not counted.isdisjoint(changed)


def _resized(array: NDArray[Any], shape: Sequence[int]) -> NDArray[Any]:
    if not array.size:
        return np.zeros(shape, array.dtype)
    for axis, size in enumerate(shape):
        array = array.take(range(size), axis, mode="wrap") if size != array.shape[axis] else array
    return array


def _made_up(spec: InputSpec, shape: Sequence[int], sizes: Sizes, rng: np.random.Generator) -> Any:
    if spec.map and spec.map.keys and not spec.is_sequence:
        return spec.map.made_up(rng)
    if spec.dtype is None:
        raise InputError(f"onnxopt cannot make up a value for the input {spec.name!r}. Give one with --inputs.")
    count = None if spec.count is None else size_of(spec.count, {**dict.fromkeys(names_in(spec.count), 1), **sizes})
    values: Any
    if spec.example is not None:
        values = np.resize(spec.example, shape)
    elif spec.elements:
        held = [size_of(dim, {**dict.fromkeys(names_in(dim), 1), **sizes}) for dim in spec.elements]
        values = np.broadcast_to(np.resize(held, shape[-1:]), shape)
    elif spec.dtype.kind == "O":
        values = rng.choice(["a", "b", "the", "model"], shape)
    elif spec.role == "mask":
        values = _mask(shape, count)
    elif count is not None:
        values = _counts(spec, shape, count)
    elif spec.dtype.kind in "iub":
        natural = {"b": 2, "u": 256, "i": 128}[spec.dtype.kind] if spec.dtype.itemsize == 1 else 2
        values = rng.integers(0, min(spec.limit or natural, natural if spec.dtype.itemsize == 1 else 1 << 15), shape)
    else:
        values = rng.standard_normal(shape, np.float32)
    return np.asarray(values).astype(spec.dtype, copy=False)


def _mask(shape: Sequence[int], cached: int | None) -> NDArray[np.bool_]:
    """A quarter is padding: at the end of a text, or at the start of a cache, which the new tokens follow."""
    mask = np.ones(shape, bool)
    if cached is not None:
        mask[..., : cached // 4] = False
    elif shape and shape[-1] > 3:
        mask[..., -(shape[-1] // 4) :] = False
    return mask


def _counts(spec: InputSpec, shape: Sequence[int], count: int) -> NDArray[Any]:
    values = np.full(shape, count)
    if spec.role == "positions" and shape:
        values += np.arange(shape[-1])
    if spec.role == "length" and shape:  # one row is full, and the others are padded
        values[1:] -= count // 4
    return values % spec.limit if spec.limit else values
