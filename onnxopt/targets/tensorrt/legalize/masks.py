"""y[mask] = f(x[mask]) without NonZero, which TensorRT-RTX lacks, and whose size the host would wait for."""

from __future__ import annotations

from onnx import TensorProto

from onnxopt.analysis.availability import gaps
from onnxopt.graph import Node, NotConstant, Value
from onnxopt.ops import permutation
from onnxopt.passes.rules import Refusal, Rewrite, Rewriter
from onnxopt.passes.shape_nodes import ALLOW_ZERO_OPSET
from onnxopt.targets.tensorrt.legalize.rows import Rows, risky_operand
from onnxopt.targets.tensorrt.legalize.rules import legalizer

_WIDER_TYPES: dict[int, int] = {
    TensorProto.BFLOAT16: TensorProto.FLOAT,
    **dict.fromkeys((TensorProto.BOOL, TensorProto.INT8, TensorProto.UINT8), TensorProto.INT32),
    **dict.fromkeys((TensorProto.INT16, TensorProto.UINT16), TensorProto.INT32),
    **dict.fromkeys((TensorProto.UINT32, TensorProto.UINT64), TensorProto.INT64),
}
"""For a type that Where may lack, one that it has, and that a cast there and back leaves unchanged."""


def _select(rw: Rewriter, mask: Value, chosen: Value, other: Value) -> Value:
    """Where(mask, chosen, other), by way of a wider type if the target has no kernel for this one."""
    where = rw.node("Where", [mask, chosen, other], 1, {})
    if other.dtype not in _WIDER_TYPES or not gaps(where, rw.opset, rw.target.runtimes):
        return where.output
    widened = [rw.op("Cast", value, to=_WIDER_TYPES[other.dtype]) for value in (chosen, other)]
    return rw.op("Cast", rw.op("Where", mask, *widened), to=other.dtype)


def downstream(start: Node) -> list[Node]:
    """The nodes of its graph that depend on a node, in order."""
    reached, found = set(start.outputs), []
    for node in start.graph.sorted():
        if not reached.isdisjoint(node.operands()):
            reached.update(node.outputs)
            found.append(node)
    return found


def _transposes(node: Node) -> bool:
    if node.op == "Transpose":
        return permutation(node) == (1, 0)
    return node.op == "Reshape" and node.inputs[0].shape[0] == 1 and node.output.shape == node.inputs[0].shape[::-1]


class _Unmasker:
    """Copies what is done to the selected rows, so that it is done to all rows."""

    def __init__(self, rw: Rewriter, nonzero: Node) -> None:
        self.rw, self.nonzero, mask = rw, nonzero, nonzero.inputs[0]
        self.mask = mask if mask.dtype == TensorProto.BOOL else rw.op("Cast", mask, to=TensorProto.BOOL)
        self.rows = Rows(nonzero.output.shape[1])
        self.count = rw.op("Shape", rw.op("Reshape", self.mask, rw.ints([-1])))
        self.indices: set[Value] = set()
        self.copies = {nonzero.output: self._dummy(rw.ints([mask.rank]), self.count)}
        self.results: dict[Value, Value] = {}

    def _dummy(self, *sizes: Value) -> Value:
        """A tensor that is only there to have its shape taken."""
        return self.rw.op("ConstantOfShape", self.rw.op("Concat", *sizes, axis=0))

    def _require_aligned(self, data: Value) -> None:
        if data in self.rows or data in self.copies or data.shape[: self.mask.rank] != self.mask.shape:
            raise NotConstant("the mask is not known to have the leading dimensions of what it indexes")

    def _reshape(self, value: Value, target: Value, data: Value) -> Value:
        """From the shape of `data` to its rows, or back. Axes shift, so a computed 0 must not copy one."""
        if self.mask.rank == 1 or all(map(self.rw.is_nonempty, data.shape[1:])):
            return self.rw.op("Reshape", value, target)
        if self.rw.opset < ALLOW_ZERO_OPSET:
            raise NotConstant("an axis may be empty, which a Reshape of this opset cannot be told")
        return self.rw.op("Reshape", value, target, allowzero=1)

    def _gather(self, data: Value) -> Value:
        self._require_aligned(data)
        rest = self.rw.op("Slice", self.rw.op("Shape", data), starts=[self.mask.rank], ends=[data.rank])
        return self._reshape(data, self.rw.op("Concat", self.count, rest, axis=0), data)

    def _scatter(self, data: Value, updates: Value) -> Value:
        self._require_aligned(data)
        rw, trailing = self.rw, range(self.mask.rank, data.rank)
        mask = rw.op("Unsqueeze", self.mask, axes=trailing) if trailing else self.mask
        return _select(rw, mask, self._reshape(self.copies[updates], rw.op("Shape", data), data), data)

    def _copy(self, node: Node) -> None:
        rw, operands = self.rw, [self.copies.get(value, value) for value in node.inputs]
        if (risk := risky_operand(node)) and node.inputs[risk[0]] in self.rows:
            risky = operands[risk[0]]
            selected = rw.op("Reshape", self.mask, rw.ints([-1] + [1] * (risky.rank - 1)))
            operands[risk[0]] = _select(rw, selected, risky, rw.scalar(risk[1], risky.dtype))
        for old, new in zip(node.outputs, rw.like(node, *operands).outputs, strict=True):
            (self.copies if old in self.rows else self.results)[old] = new

    def visit(self, node: Node) -> bool:
        """Copy a node if it needs it. False if it does anything but select, map or assign rows."""
        if self.copies.keys().isdisjoint(node.operands()):
            return True
        first, is_addressed = node.input(0), node.input(1) in self.indices
        if first is self.nonzero.output and _transposes(node):
            self.indices.add(node.output)
            self.copies[node.output] = self._dummy(self.count, self.rw.ints([self.mask.rank]))
        elif node.op == "GatherND" and is_addressed and not node.attrs.get("batch_dims"):
            self.copies[node.output] = self._gather(first)
            self.rows.rows.add(node.output)
        elif node.op == "ScatterND" and is_addressed:
            if node.inputs[2] not in self.rows.rows or node.attrs.get("reduction", "none") != "none":
                return False
            self.results[node.output] = self._scatter(first, node.inputs[2])
        else:
            reads_indices = any(value in self.indices or value is self.nonzero.output for value in node.inputs)
            if node.subgraphs or (reads_indices and node.op not in ("Shape", "Size")) or not self.rows.admit(node):
                return False
            self._copy(node)
        return True


@legalizer("NonZero")
def masked_assignment(node: Node, rw: Rewriter) -> Rewrite:
    """y[mask] = f(x[mask]) -> Where(mask, f(x), y), when f treats each row by itself.

    The rows left out are computed too, and dropped. Their indices and integer divisors are made harmless first.
    """
    if not node.inputs[0].rank:
        return Refusal("the mask is a scalar")
    unmasker = _Unmasker(rw, node)
    if not all(map(unmasker.visit, downstream(node))):
        return Refusal("the selected rows are not known to be treated one by one")
    if any(reader.graph is not node.graph or not reader.alive for old in unmasker.copies for reader, _ in old.uses):
        return Refusal("the selected rows leave the graph")
    return unmasker.results or Refusal("nothing is assigned")
