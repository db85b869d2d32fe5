"""The range of each size at a cut that depends on the data.

In a detector, NonMaxSuppression finds K boxes and a later engine reads a [K, 4] tensor. K is from 0 to the operator's
own limit, whatever it was on the sample inputs. A limit is guessed only where no operator sets one.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from onnxopt.graph import Graph, Node, Value
from onnxopt.ops import axis_of
from onnxopt.symbolic import Atom, Dim, Expr, is_resolved, minimum, product
from onnxopt.targets.tensorrt.runtime.options import Profile, Span

HEADROOM = 4


class UpperBounds:
    """Upper bounds on sizes, given those of the inputs' dimensions. A size with no known bound has infinity."""

    def __init__(self, graph: Graph, greatest: Mapping[str, int]) -> None:
        self._greatest = greatest
        self._unknowns: dict[Atom, float] = {}
        for node in graph.walk():
            if all(value.type.shape is not None for value in (*node.inputs[:2], *node.outputs[:1]) if value):
                for size, limit in _bounded_sizes(node):
                    if isinstance(size, Expr) and size.atom and size.atom.kind == "unknown":
                        self._unknowns[size.atom] = min(self.of(size), self.of(limit))

    def of(self, size: Dim) -> float:
        if isinstance(size, int):
            return size
        terms = [k * math.prod(map(self._of_atom, atoms)) for atoms, k in size.terms.items() if k > 0 or not atoms]
        return math.inf if any(map(math.isnan, terms)) else sum(terms)

    def _of_atom(self, atom: Atom) -> float:
        limits = [self.of(argument) for argument in atom.args]
        match atom.kind:
            case "symbol":
                return self._greatest.get(atom.name, math.inf)
            case "unknown":
                return self._unknowns.get(atom, math.inf)
            case "min":
                return min(limits)
            case "div":
                divisor = atom.args[1]
                return limits[0] // divisor if isinstance(divisor, int) and limits[0] < math.inf else limits[0]
        return max(limits)


def _bounded_sizes(node: Node) -> Iterator[tuple[Dim, Dim]]:
    """Each data-dependent size of a node's results, with its upper bound."""
    match node.op:
        case "NonZero":
            yield node.output.shape[1], product(node.inputs[0].shape)
        case "NonMaxSuppression":
            batch, classes, boxes = node.inputs[1].shape
            limit = node.input(2).type.data if node.input(2) else (0,)
            yield node.output.shape[0], batch * classes * (minimum(boxes, limit[0]) if limit and limit[0] else boxes)
        case "TopK":
            yield node.output.shape[axis_of(node, -1)], node.inputs[0].shape[axis_of(node, -1)]
        case "Unique" | "Compress":
            source = node.inputs[0]
            most = source.shape[axis_of(node)] if "axis" in node.attrs else product(source.shape)
            yield from ((size, most) for value in node.outputs for size in value.type.shape or ())
        case "Slice":
            yield from zip(node.output.shape, node.inputs[0].shape, strict=True)


@dataclass(frozen=True)
class OpenSize:
    """A size that depends on the data, and the axes of an engine's inputs that have it."""

    name: str
    places: Sequence[tuple[str, int]]
    seen: Span
    limit: float
    given: Sequence[int] | None
    """The user's least, typical and greatest."""

    @property
    def guess(self) -> int:
        return HEADROOM * max(self.seen.max[0], 1)


def open_sizes(
    inputs: Sequence[Value],
    seen: Profile,
    names: Mapping[Dim, str],
    limits: UpperBounds,
    given: Mapping[str, Sequence[int]],
) -> list[OpenSize]:
    places: dict[Dim, list[tuple[str, int]]] = {}
    for value in inputs:
        for axis, size in enumerate(value.type.shape or () if value.name in seen.shapes else ()):
            if not is_resolved(size):
                places.setdefault(size, []).append((value.name or "", axis))
    found = []
    for size, own in places.items():
        name, axis = own[0]
        span = Span._make((end[axis],) for end in seen.shapes[name])
        found.append(OpenSize(names[size], own, span, limits.of(size), given.get(names[size])))
    return found


def profiles_to_try(seen: Profile, sizes: Sequence[OpenSize]) -> list[Profile]:
    """From the widest to the observed sizes, since TensorRT cannot build every model for 0 or for a very large size."""
    profiles: list[Profile] = []
    for least, is_capped in ((0, False), (1, False), (0, True), (1, True)):
        ranges = [size.given or _range(size, least, is_capped) for size in sizes]
        profiles.append(_with_ranges(seen, sizes, ranges))
    if not any(size.given for size in sizes):
        profiles.append(seen)
    return [profile for index, profile in enumerate(profiles) if profile not in profiles[:index]]


def _range(size: OpenSize, least: int, is_capped: bool) -> tuple[int, int, int]:
    most = min(size.limit, size.guess) if is_capped or size.limit == math.inf else size.limit
    greatest = max(int(most), size.seen.max[0], 1)
    return least, max(size.seen.opt[0], 1), greatest


def _with_ranges(seen: Profile, sizes: Sequence[OpenSize], ranges: Sequence[Sequence[int]]) -> Profile:
    shapes = {name: [list(end) for end in span] for name, span in seen.shapes.items()}
    for size, ends in zip(sizes, ranges, strict=True):
        for name, axis in size.places:
            for shape, end in zip(shapes[name], ends, strict=True):
                shape[axis] = end
    return Profile({name: Span._make(map(tuple, ends)) for name, ends in shapes.items()}, seen.values)


def caveats(engine: str, profile: Profile, sizes: Sequence[OpenSize]) -> Iterator[str]:
    """A warning for each size that the model can give and the engine does not accept."""
    for size in sizes:
        name, axis = size.places[0]
        least, typical, most = (end[axis] for end in profile.shapes[name])
        if not size.given and (least > 0 or most < size.limit):
            cause = "the model sets it no limit" if size.limit == math.inf else "a wider range does not build"
            yield (
                f"{engine} accepts only {least} to {most} as the size of {name!r} along axis {axis}, because {cause}. "
                f"For another range, give --dim {size.name}={least}:{typical}:MAX."
            )
