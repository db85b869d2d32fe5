"""No cost-guarded rewrite makes memory or work grow with a higher power of the dynamic sizes.

Costs are estimated at one example size. With h[N, 8] and a small N, (h @ hᵀ) @ h looks cheaper than h @ (hᵀ @ h), but
it holds an N × N matrix. So the degrees of the polynomials are compared too: in each symbol, and in all together,
since two symbols may be the same size at run time.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable

from onnxopt.analysis.bodies import parts_of
from onnxopt.graph import Node
from onnxopt.ops.einsum import summed_terms
from onnxopt.passes.invariants.change import Change
from onnxopt.passes.rules import Refusal
from onnxopt.symbolic import Atom, Dim, Shape, symbols


def steeper_growth(change: Change) -> Refusal | None:
    new_tensors = {value.type.shape or () for node in change.added for value in node.outputs}
    new_work = _work(change.added)
    leaves = {leaf for shape in new_tensors | new_work for dim in shape for leaf in symbols(dim)}
    if not leaves:
        return None
    removed = [part for node in change.removed for part in (node, *parts_of(node))]  # a fused attention has scores too
    old_tensors = {value.type.shape or () for node in removed for value in (*node.inputs, *node.outputs)}
    old_work = _work(removed) | old_tensors
    for leaf in (None, *leaves):
        for new, old in ((new_tensors, old_tensors), (new_work, old_work)):
            if _highest_degree(new, leaf) > max(_highest_degree(old, leaf), 1):
                return Refusal("its memory or work would grow with a higher power of a dynamic size")
    return None


def _work(nodes: Iterable[Node]) -> set[Shape]:
    """For each contraction, the sizes whose product is its number of multiplications."""
    return {(*(node.output.type.shape or ()), terms) for node in nodes if (terms := summed_terms(node))}


def _highest_degree(shapes: Iterable[Shape], leaf: Atom | None) -> int:
    return max((_shape_degree(shape, leaf) for shape in shapes), default=0)


@functools.lru_cache(maxsize=1 << 12)
def _shape_degree(shape: Shape, leaf: Atom | None) -> int:
    return sum(_degree(dim, leaf) for dim in shape)


def _degree(dim: Dim, leaf: Atom | None) -> int:
    """The degree in one symbol, or in all of them if `leaf` is None."""
    if isinstance(dim, int):
        return 0
    return max(sum(_atom_degree(atom, leaf) for atom in monomial) for monomial in dim.terms)


def _atom_degree(atom: Atom, leaf: Atom | None) -> int:
    if not atom.args:
        return int(leaf is None or atom == leaf)
    degrees = [_degree(arg, leaf) for arg in atom.args]
    if atom.kind == "div":
        return degrees[0] - degrees[1]
    return min(degrees) if atom.kind == "min" else max(degrees)
