"""The ranges of sizes that the user asks a compiled model to accept."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from onnxopt.data.specs import InputSpec, resolve_sizes
from onnxopt.errors import InputError
from onnxopt.options import InputOptions, Shapes


@dataclass(frozen=True)
class Ranges:
    """The least, typical and greatest of each symbol, and of each shape tensor's elements, where the user gave them."""

    sizes: tuple[dict[str, int], ...] = ({}, {}, {})
    values: tuple[dict[str, tuple[int, ...]], ...] = field(default=({}, {}, {}))

    @property
    def typical(self) -> dict[str, int]:
        least, typical, greatest = self.sizes
        return least | greatest | typical

    def around(self, typical: dict[str, int]) -> Ranges:
        """The same bounds with other typical sizes."""
        least, _, greatest = self.sizes
        return Ranges((least, typical, greatest), self.values)


def _holds_sizes(spec: InputSpec) -> bool:
    is_small = spec.shape is not None and len(spec.shape) <= 1 and all(isinstance(dim, int) for dim in spec.shape)
    return is_small and spec.dtype is not None and spec.dtype.kind == "i"


def read_ranges(
    specs: Sequence[InputSpec], shapes: Sequence[Shapes | None], dims: Mapping[str, int | Sequence[int]] | None
) -> Ranges:
    """Read the min, opt and max shapes, and dimensions with one size or three.

    As in trtexec, the "shape" of an integer scalar or vector of fixed length gives its elements.
    """
    triples = {}
    for name, given in (dims or {}).items():
        triples[name] = list(given) if isinstance(given, Sequence) else [given]
        if len(triples[name]) not in (1, 3):
            raise InputError(f"The dimension {name!r} has {len(triples[name])} sizes. Give one, or MIN:OPT:MAX.")
    counts = {spec.name: int(spec.shape[0]) if spec.shape else 1 for spec in specs if _holds_sizes(spec)}
    sizes, values = [], []
    for end, named in enumerate(shapes):
        values.append({name: tuple(shape) for name, shape in (named or {}).items() if name in counts})
        for name, elements in values[-1].items():
            if len(elements) != counts[name]:
                raise InputError(
                    f"The input {name!r} holds {counts[name]} sizes, not {len(elements)}. Give one for each."
                )
        true_shapes = {name: shape for name, shape in (named or {}).items() if name not in counts}
        sizes.append(resolve_sizes(specs, true_shapes, {name: t[end % len(t)] for name, t in triples.items()}))
    return Ranges(tuple(sizes), tuple(values))


def asked_ranges(specs: Sequence[InputSpec], options: InputOptions) -> Ranges:
    """Only the true ranges, for the commands in which a single size is a mere example."""
    ranged = {name: sizes for name, sizes in (options.dims or {}).items() if isinstance(sizes, Sequence)}
    return read_ranges(specs, (options.min_shapes, None, options.max_shapes), ranged)
