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

_SMALL, _NEARBY, _MOST_NODES = 3, 48, 1024  # in a region; a follow-up of another rule looks only nearby
_Switched = dict[Node, Crossing]


class _Verdict(NamedTuple):
    """Why a region refused a layout. It stands for the rest of the sweep, unless a small region changes."""

    reason: str
    sweep: int
    uses: dict[Value, set[tuple[Node, int]]]
    is_nested: bool

    @staticmethod
    def of(region: Region, rw: Rewriter) -> _Verdict:
        uses = {value: set(value.uses) for value in region.views if len(value.uses) <= MOST_READERS}
        return _Verdict(_explanation(region), rw.sweep, uses, rw.is_nested)

    def stands(self, rw: Rewriter) -> bool:
        if self.sweep != rw.sweep or (self.is_nested and not rw.is_nested):
            return False
        is_large = len(self.uses) > 2 * _NEARBY and not rw.is_nested  # any change brings another sweep
        return is_large or all(value.uses.keys() == uses for value, uses in self.uses.items())


class _Verdicts(dict[tuple[Value, Shuffle], _Verdict]):
    """By each value of the region, and the layout that it would have had."""


@rule(*SHUFFLE_OPS)
def move_shuffle(node: Node, rw: Rewriter) -> Iterator[Rewrite]:
    """f(s(x), y) <-> s'(f'(x, s''(y))), for all the nodes of a region that gain by it together."""
    verdicts, proposals, regions = rw.memo(_Verdicts), list(_proposals(node)), []
    for start, view in proposals:
        if not (verdict := verdicts.get((start, view))) or not verdict.stands(rw):
            region = Region(node.graph, start, view, rw.memo(Crossings), _NEARBY if rw.is_nested else _MOST_NODES)
            gains, ties = _choices(region, rw, view)
            regions.append((region, ties))
            yield from (_switch(rw, switched) for switched in gains)
    for region, ties in regions:
        yield from (_switch(rw, switched) for switched in ties)
        verdicts.update(dict.fromkeys(region.views.items(), _Verdict.of(region, rw)))
    reasons = {"below" if key[0] is node.output else "above": verdicts[key].reason for key in reversed(proposals)}
    explained = "; ".join(f"{side} it, {reason}" for side, reason in reversed(reasons.items()))
    yield Refusal(explained or "it leads to another shuffle, and together they are in normal form")


def _proposals(node: Node) -> Iterator[tuple[Value, Shuffle]]:
    """The layouts in which the nodes below a chain, and then those above, would need none of it or one node less."""
    y = node.output
    if not (last := as_shuffle(node)) or (len(y.uses) <= MOST_READERS and all(as_shuffle(n) for n, _ in y.uses)):
        return
    x, whole = chain(y)
    if len(y.uses) <= MOST_READERS:
        yield from ((y, view) for view in _variants(whole.inverse(), last.inverse()))
    if not as_shuffle(x.producer) and not x.const and (x.producer or len(x.uses) > 1):
        while node.inputs[0] is not x and node.inputs[0].producer:
            node = node.inputs[0].producer
        yield from ((x, view) for view in _variants(whole, as_shuffle(node) or whole))


def _variants(whole: Shuffle, nearest: Shuffle) -> list[Shuffle]:
    """The whole chain, its nearest node, and its reordering alone, which swaps a transpose with a reshape."""
    variants = [whole, nearest]
    if whole.steps and (factorized := factorize(whole)):
        splits, groups = factorized
        variants.append(whole._replace(target=tuple(splits[axis][k] for group in groups for axis, k in group)))
    return [view for view in dict.fromkeys(variants) if not view.is_identity]


def _choices(region: Region, rw: Rewriter, view: Shuffle) -> tuple[list[_Switched], list[_Switched]]:
    """The sets of nodes that would copy less, and then no more, each from the boldest change of kernels to none.

    One that copies no less may still let kernels fuse where a matrix kernel is near, or shed the reshapes that
    broadcasting implies in a small region.
    """
    near = (*region.crossings, *region.obstacles, *(chain(v)[0].producer for v in region.views))
    may_fuse = any(n and (n.op == "Conv" or (view.steps and n.op in ("MatMul", "Gemm"))) for n in near)
    levels = sorted({crossing.change for crossing in region.crossings.values()}, reverse=True)
    cuts = [region.choose(most, rw.sizes) for most in levels]
    gains = dict.fromkeys(frozenset(fewest) for gain, fewest, _ in cuts if gain > 0)
    ties = dict.fromkeys(
        frozenset(most) for _, _, most in cuts if most and (may_fuse or len(region.crossings) <= _SMALL)
    )

    def switched(chosen: frozenset[Hashable]) -> _Switched:
        return {node: crossing for node, crossing in region.crossings.items() if node in chosen}

    return list(map(switched, gains)), [switched(chosen) for chosen in ties if chosen not in gains]


def _explanation(region: Region) -> str:
    if not region.crossings:
        return next(iter(region.obstacles.values()), "it reads an input")
    obstacle = next(iter(region.obstacles.values()), None)
    return "moving it would not lower the cost" + (f" ({obstacle})" if obstacle else "")


def _switch(rw: Rewriter, switched: _Switched) -> dict[Value, Value]:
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
