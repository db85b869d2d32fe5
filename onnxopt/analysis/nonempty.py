"""Which sizes cannot be 0 in a run that succeeds.

Any dynamic size may be 0: a detector finds nothing, or a decoder has no past yet. But a model that fails on a size
says that it need not be kept working there. Take x[N, 3, H, W]:

    y = Conv(x, w), 3×3 with stride 2 and padding 1      needs (H + 1) // 2 >= 1, and the same of W
    z = MatMul(Transpose(y), v)                          may become a Conv, which needs the same

With H = 0 the first size is 0, so H >= 1 too, and so is any size that grows with H and W, such as H * W. Nothing is
learned of N. What a node in a branch or a loop's body needs is known only there, since it may never run.
"""

from __future__ import annotations

from onnxopt.graph import Graph, Node
from onnxopt.ops.empty import needed_sizes
from onnxopt.symbolic import Atom, Dim, Expr, divide_exactly, is_resolved, less_equal, substitute, symbols
from onnxopt.symbolic.polynomial import from_atom


class _Facts:
    """The sizes that are at least 1 in one graph."""

    def __init__(self) -> None:
        self.sizes: dict[Expr, None] = {}
        self._leaves: set[Atom] = set()
        self._answers: dict[Dim, bool] = {}

    def learn(self, size: Dim) -> None:
        if isinstance(size, Expr) and size not in self.sizes:
            self.sizes[size] = None
            self._leaves.update(leaf for leaf in symbols(size) if less_equal(_at_zero(size, leaf), 0))
            self._answers.clear()

    def include(self, outer: _Facts) -> None:
        for size in outer.sizes:
            self.learn(size)

    def prove(self, size: Dim) -> bool:
        if isinstance(size, int):
            return size >= 1
        if size not in self._answers:
            self._answers[size] = size in self.sizes or self._follows(size)
        return self._answers[size]

    def _follows(self, size: Expr) -> bool:
        from_one = substitute(size, lambda leaf: from_atom(leaf) + int(leaf in self._leaves))
        if less_equal(1, from_one):
            return True
        cofactors = (divide_exactly(size, known) for known in self.sizes)
        if any(cofactor is not None and self.prove(cofactor) for cofactor in cofactors):
            return True
        return any(less_equal(known, size) for known in self.sizes if symbols(known) <= symbols(size))


def _at_zero(size: Dim, zero: Atom) -> Dim:
    return substitute(size, lambda leaf: 0 if leaf == zero else from_atom(leaf))


class Nonempty:
    """Reads a graph's nodes only when it is asked about a size that it cannot yet prove.

    What it has learned stays true under every rewrite, because it is about the inputs that the original accepts.
    """

    def __init__(self) -> None:
        self._facts: dict[Graph, _Facts] = {}
        self._read_at: dict[Graph, int] = {}

    def holds(self, size: Dim, graph: Graph, version: int, without: Node | None = None) -> bool:
        """Whether a size is at least 1 wherever a graph runs, on the evidence of all nodes but one.

        A graph is read again only for a new `version`, when its types may have become more precise.
        """
        if isinstance(size, int):
            return size >= 1
        if graph in self._facts and self._facts[graph].prove(size):
            return True
        return self._current(graph, version, without).prove(size)

    def outlives_evidence(self, graph: Graph) -> bool:
        """Whether some size is known to be nonzero only from nodes that the graph no longer has."""
        known = self._facts[graph].sizes if graph in self._facts else ()
        afresh = Nonempty()
        return not all(afresh.holds(size, graph, 0) for size in known if is_resolved(size))

    def _current(self, graph: Graph, version: int, without: Node | None) -> _Facts:
        facts = self._facts.setdefault(graph, _Facts())
        if self._read_at.get(graph) != version:
            self._read_at[graph] = version
            if graph.owner:
                facts.include(self._current(graph.owner.graph, version, without))
            for node in graph.nodes:
                for size in needed_sizes(node) if node is not without else ():
                    facts.learn(size)
        return facts
