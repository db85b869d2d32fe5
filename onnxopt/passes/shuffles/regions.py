"""Moving shuffles: each one proposes its own layout, undone, to the region beside it."""

from __future__ import annotations

import functools
import graphlib
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from onnxopt.graph import Node, Value
from onnxopt.layout import Shuffle
from onnxopt.layout.shuffle import factorize
from onnxopt.ops.crossing import SHUFFLE_OPS, Crossing, as_shuffle, chain
from onnxopt.passes.rules import Refusal, Rewrite, Rewriter, rule
from onnxopt.passes.shuffles.chains import reshaped, shuffled
from onnxopt.passes.shuffles.region import MOST_READERS, Crossings, Region, readers
from onnxopt.symbolic import Dim, is_resolved

_SMALL = 3  # nodes


class _Verdict(NamedTuple):
    """Why a region refused a layout. It stands for the rest of the sweep, unless the region changes."""

    reason: str
    sweep: int
    uses: dict[Value, set[tuple[Node, int]]]

    def stands(self, rw: Rewriter) -> bool:
        return self.sweep == rw.sweep and all(value.uses.keys() == uses for value, uses in self.uses.items())


class _Verdicts(dict[tuple[Value, Shuffle], _Verdict]):
    """By each value of the region, and the layout that it would have had."""


@rule(*SHUFFLE_OPS)
def move_shuffle(node: Node, rw: Rewriter) -> Iterator[Rewrite]:
    """f(s(x), y) <-> s'(f'(x, s''(y))), for all the nodes of a region that gain by it together."""
    verdicts, reasons = rw.memo(_Verdicts), {}
    for start, view in _proposals(node):
        if not (verdict := verdicts.get((start, view))) or not verdict.stands(rw):
            region = Region(node.graph, start, view, rw.memo(Crossings))
            for switched in _choices(region, rw, view):
                yield _switch(rw, switched)
            uses = {value: set(value.uses) for value in region.views if len(value.uses) <= MOST_READERS}
            verdict = _Verdict(_explanation(region), rw.sweep, uses)
            verdicts.update(dict.fromkeys(region.views.items(), verdict))
        reasons[f"{'below' if start is node.output else 'above'}, {verdict.reason}"] = None
    yield Refusal("; ".join(reasons) or "it is part of a chain in normal form")


def _proposals(node: Node) -> Iterator[tuple[Value, Shuffle]]:
    """The layouts in which the nodes below, and then those above, would not need this shuffle or its chain."""
    if not (own := as_shuffle(node)):
        return
    x, y = node.inputs[0], node.output
    if len(y.uses) <= MOST_READERS and not all(as_shuffle(reader) for reader, _ in y.uses):
        yield from ((y, view) for view in _variants(chain(y)[1].inverse(), own.inverse()))
    if not as_shuffle(x.producer) and not x.const and (x.producer or len(x.uses) > 1):
        while (reader := y.sole_consumer) and as_shuffle(reader) and chain(reader.output)[0] is x:
            y = reader.output
        yield from ((x, view) for view in _variants(chain(y)[1], own))


def _variants(whole: Shuffle, nearest: Shuffle) -> list[Shuffle]:
    """The whole chain, its nearest node, and its reordering alone, which swaps a transpose with a reshape."""
    variants = [whole, nearest]
    if whole.steps and (factorized := factorize(whole)):
        splits, groups = factorized
        variants.append(whole._replace(target=tuple(splits[axis][k] for group in groups for axis, k in group)))
    return [view for view in dict.fromkeys(variants) if not view.is_identity]


def _choices(region: Region, rw: Rewriter, view: Shuffle) -> Iterator[dict[Node, Crossing]]:
    """The sets of nodes worth trying, from the boldest change of kernels to none.

    A choice that copies no less may still let kernels fuse, so those are tried where a matrix kernel is near. It may also
    leave reshapes that broadcasting implies, so they are tried in a small region too.
    """
    tried: list[set[Hashable]] = [set()]
    near = (*region.crossings, *region.obstacles, *(chain(v)[0].producer for v in region.views))
    may_fuse = any(n and (n.op == "Conv" or (view.steps and n.op in ("MatMul", "Gemm"))) for n in near)
    for most in sorted({crossing.change for crossing in region.crossings.values()}, reverse=True):
        gain, fewest, all_of_them = region.choose(most, rw.sizes)
        for chosen in (
            fewest if gain > 0 else set(),
            all_of_them if may_fuse or len(region.crossings) <= _SMALL else set(),
        ):
            if chosen not in tried:
                tried.append(chosen)
                yield {node: crossing for node, crossing in region.crossings.items() if node in chosen}


def _explanation(region: Region) -> str:
    if not region.crossings:
        return next(iter(region.obstacles.values()), "it reads an input")
    obstacle = next(iter(region.obstacles.values()), None)
    return "moving it would not lower the cost" + (f" ({obstacle})" if obstacle else "")


def _switch(rw: Rewriter, switched: dict[Node, Crossing]) -> dict[Value, Value]:
    """Rebuild the nodes in their new layout, and give everyone else the values as they were."""

    rebuilt: dict[Value, tuple[Value, Shuffle]] = {}  # for each old result, the new one and the way back from it

    @functools.cache
    def converted(source: Value, shuffle: Shuffle) -> Value:
        return shuffled(rw, source, shuffle)

    def laid_out(value: Value, view: Shuffle) -> Value:
        if value.const:
            return converted(value, view)
        base, path = chain(value)
        if base in rebuilt:
            source, back = rebuilt[base]
            return converted(source, back.then(path).then(view))
        return value if view.is_identity else converted(base, path.then(view))

    def sources(node: Node) -> list[Node]:
        data = (value for value, view in zip(node.inputs, switched[node].shuffles, strict=False) if view)
        return [producer for value in data if (producer := chain(value)[0].producer) and producer in switched]

    for node in graphlib.TopologicalSorter({node: sources(node) for node in switched}).static_order():
        rw.root, (views, emit, _) = node, switched[node]
        inputs = [laid_out(value, view) if view else value for value, view in zip(node.inputs, views, strict=False)]
        for old, new, view in zip(node.outputs, emit(rw, inputs), views[len(inputs) :], strict=False):
            if view:
                rebuilt[old] = _fitted(rw, new, view), view.inverse()
    replacements = {}
    for base in rebuilt:
        for value, _, reader, slot in readers(base):
            if reader not in switched or switched[reader].shuffles[slot] is None:
                replacements[value] = laid_out(value, Shuffle.identity(value.shape))
    return replacements


def _fitted(rw: Rewriter, value: Value, view: Shuffle) -> Value:
    """A rebuilt result with the shape that was planned for it, which inference may spell differently."""
    shape = value.type.shape
    if shape is None or (len(shape) == len(view.target) and all(map(_may_be, shape, view.target))):
        value.type = value.type._replace(shape=view.target)
    return reshaped(rw, value, *view.target)


def _may_be(inferred: Dim, planned: Dim) -> bool:
    return inferred == planned or not (is_resolved(inferred) or planned == 1)
