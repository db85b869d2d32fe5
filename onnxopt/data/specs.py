"""The inputs that a model declares, and the sizes of a sample. It imports no onnx, so a child process can use it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import NDArray

from onnxopt.arguments import by_pattern, unknown_name
from onnxopt.data import Feed
from onnxopt.errors import InputError
from onnxopt.sizing import Sizes
from onnxopt.symbolic import Dim

if TYPE_CHECKING:
    from onnxopt.data.maps import MapSpec
    from onnxopt.data.size_inputs import SizeUse


@dataclass(frozen=True)
class InputSpec:
    """An input as the model declares it, and what its uses say of the values that it may take."""

    name: str
    dtype: np.dtype[Any] | None
    """None for a map or another kind that has no array."""
    shape: tuple[int | str, ...] | None
    """Numbers and symbol names; None where even the rank is open."""
    is_sequence: bool = False
    is_optional: bool = False
    """Whether a sample may leave it out."""
    role: Literal["data", "mask", "length", "positions", "fill"] = "data"
    count: Dim | None = None
    """By its role: the cache at the start of a mask, the full length, the first position, or every element."""
    limit: int | None = None
    """Integers stay below this, as indices into a table must."""
    example: NDArray[Any] | None = None
    """A value that suits it better than a random one."""
    settings: tuple[float, ...] = ()
    """The values that the model tells apart, if it is a switch."""
    size_use: SizeUse | None = None
    """What its numbers are to the size of some tensor."""
    elements: tuple[Dim, ...] = ()
    """The sizes that it holds along its last axis."""
    map: MapSpec | None = None
    """For a map, or a sequence of maps."""
    aliases: Mapping[str, str] = field(default_factory=dict)
    """The declared word for each symbol that is a label: "None" or the like, or a name whose axes differ in size."""


def symbols_of(specs: Sequence[InputSpec]) -> list[str]:
    return list(dict.fromkeys(dim for spec in specs for dim in spec.shape or () if isinstance(dim, str)))


def _spec_named(specs: Sequence[InputSpec], name: str) -> InputSpec:
    for spec in specs:
        if spec.name == name:
            return spec
    raise unknown_name("input", name, (spec.name for spec in specs))


def fits(spec: InputSpec, shape: Sequence[int]) -> bool:
    if spec.shape is None:
        return True
    return len(shape) == len(spec.shape) and all(isinstance(d, str) or d == n for d, n in zip(spec.shape, shape))  # noqa: B905


def _bind(spec: InputSpec, shape: Sequence[int]) -> dict[str, int]:
    if not fits(spec, shape):
        declared = ", ".join(map(str, spec.shape or ()))
        raise InputError(
            f"The input {spec.name!r} has the shape [{declared}], which {list(shape)} does not fit. Change that size."
        )
    return {dim: size for dim, size in zip(spec.shape or (), shape, strict=False) if isinstance(dim, str)}


def by_symbol(specs: Sequence[InputSpec], sizes: Sizes) -> dict[str, int]:
    """The same sizes, where a word such as "None" or "batch" stands for every dimension that is declared so."""
    symbols = symbols_of(specs)
    aliases = {symbol: word for spec in specs for symbol, word in spec.aliases.items()}
    named = {name: size for name, size in sizes.items() if name in symbols or name not in aliases.values()}
    found = by_pattern(named, symbols)
    by_word = found | dict(sizes)
    return {symbol: by_word[word] for symbol, word in aliases.items() if word in by_word} | found


def resolve_sizes(
    specs: Sequence[InputSpec], shapes: Mapping[str, Sequence[int]] | None = None, dims: Sizes | None = None
) -> dict[str, int]:
    """The size of each symbol that --shape and --dim determine."""
    sizes, symbols = by_symbol(specs, dims or {}), symbols_of(specs)
    for name in sizes:
        if name not in symbols:
            raise unknown_name("dynamic dimension", name, symbols)
    for name, shape in by_pattern(shapes or {}, [spec.name for spec in specs]).items():
        for symbol, size in _bind(_spec_named(specs, name), shape).items():
            if sizes.setdefault(symbol, size) != size:
                raise InputError(f"The dimension {symbol!r} is given as both {sizes[symbol]} and {size}. Choose one.")
    if any(not isinstance(size, int | np.integer) or size < 0 for size in sizes.values()):
        raise InputError(f"Sizes are whole numbers from 0 up, unlike some of {sizes}.")
    return {name: int(size) for name, size in sizes.items()}


def sizes_in(specs: Sequence[InputSpec], shapes: Mapping[str, Sequence[int]]) -> dict[str, int]:
    """The size of each symbol in these shapes. Where inputs disagree, the last one's counts."""
    bound = (_bind(spec, shapes[spec.name]) for spec in specs if spec.name in shapes)
    return {symbol: size for sizes in bound for symbol, size in sizes.items()}


def shapes_of(feed: Feed) -> dict[str, tuple[int, ...]]:
    return {name: value.shape for name, value in feed.items() if isinstance(value, np.ndarray)}


def sizes_of(specs: Sequence[InputSpec], feed: Feed) -> dict[str, int]:
    return sizes_in(specs, shapes_of(feed))


def check_shapes(specs: Sequence[InputSpec], feed: Feed) -> None:
    for name, value in feed.items():
        spec = _spec_named(specs, name)
        for array in () if spec.dtype is None else value if spec.is_sequence else [value]:
            _bind(spec, array.shape)


def around(thresholds: Iterable[float]) -> tuple[float, ...]:
    """Each threshold, and after those a number on each side of each."""
    exact = list(dict.fromkeys(thresholds))
    return tuple(dict.fromkeys([*exact, *(number + step for number in exact for step in (1, -1))]))


def with_setting(feed: Feed, spec: InputSpec, number: float) -> Feed | None:
    """The sample with one input filled with a number. None if it is so already, or the input cannot hold that."""
    if spec.dtype is None or spec.dtype.kind not in "biuf" or spec.is_sequence:
        return None
    if spec.name in feed:
        shape = np.shape(feed[spec.name])
    elif spec.shape is not None and all(isinstance(dim, int) for dim in spec.shape):
        shape = tuple(map(int, spec.shape))
    else:
        return None
    with np.errstate(all="ignore"):
        element = np.array(number).astype(spec.dtype)
    filled = np.full(shape, element)
    if (spec.dtype.kind != "f" and element != number) or np.array_equal(filled, feed.get(spec.name, np.nan)):
        return None
    return {**feed, spec.name: filled}
