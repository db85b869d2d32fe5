"""y[mask] = f(x[mask]) without NonZero, which TensorRT-RTX lacks, and whose size the host would wait for."""

from __future__ import annotations

from collections.abc import Callable

from onnx import TensorProto

from onnxopt.analysis.availability import gaps
from onnxopt.graph import Node, NotConstant, Value
from onnxopt.ops import Family, axis_of, operator, pad_amounts, permutation, reduced_axes, slice_ranges
from onnxopt.passes.rules import Refusal, Rewrite, Rewriter
from onnxopt.passes.shape_nodes import ALLOW_ZERO_OPSET
from onnxopt.symbolic import Atom, Dim, symbols
from onnxopt.targets.tensorrt.legalize.rules import legalizer
from onnxopt.targets.tensorrt.limits.size_origins import SIZE_OPERANDS

_WIDER_TYPES: dict[int, int] = {
    TensorProto.BFLOAT16: TensorProto.FLOAT,
    **dict.fromkeys((TensorProto.BOOL, TensorProto.INT8, TensorProto.UINT8), TensorProto.INT32),
    **dict.fromkeys((TensorProto.INT16, TensorProto.UINT16), TensorProto.INT32),
    **dict.fromkeys((TensorProto.UINT32, TensorProto.UINT64), TensorProto.INT64),
}
"""For a type that Where may lack, one that it has, and that a cast there and back leaves unchanged."""
_ALONG_AN_AXIS = {"Concat": 0, "Gather": 0, "GatherElements": 0, "Hardmax": -1, "LayerNormalization": -1, "Split": 0}
_ALONG_AN_AXIS |= {"LogSoftmax": -1, "Softmax": -1, "TopK": -1}
_RESHAPES = ("Expand", "Flatten", "Reshape", "Squeeze", "Unsqueeze")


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
        self.rows = _Rows(nonzero.output.shape[1])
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
        if (risk := _risky_operand(node)) and node.inputs[risk[0]] in self.rows:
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


class _Rows:
    """Proves that a computation treats the rows of its operands one by one, however many there are.

    `rows` are the tensors whose first dimension is `count`, and whose row i depends only on row i of some sources.
    It also tracks `numbered` tensors, whose row i may depend on i, and `sizes`, whose elements depend on the count.
    """

    def __init__(self, count: Dim) -> None:
        self.count = count
        self._atoms: frozenset[Atom] = symbols(count)
        self.rows: set[Value] = set()
        self.numbered: set[Value] = set()
        self.sizes: set[Value] = set()
        self._counters: set[Value] = set()
        """Every element of row i is i."""

    def __contains__(self, value: Value) -> bool:
        return value in self.rows or value in self.numbered or value in self.sizes

    def has_rows(self, value: Value) -> bool:
        return value.shape[:1] == (self.count,) and all(self._atoms.isdisjoint(symbols(d)) for d in value.shape[1:])

    def admit(self, node: Node) -> bool:
        """Classify the results of a node that reads some of these tensors. False if it may mix or count the rows."""
        slots = [slot for slot, value in enumerate(node.inputs) if value in self]
        if node.op in ("Shape", "Size") or all(node.inputs[slot] in self.sizes for slot in slots):
            data = node.output.type.data
            if data is not None and None not in data and len(node.outputs) == 1:
                if any(not self._atoms.isdisjoint(symbols(dim)) for dim in data if dim is not None):
                    self.sizes.add(node.output)
                return True
        if any(node.inputs[slot] in self.sizes and slot not in SIZE_OPERANDS.get(node.op, ()) for slot in slots):
            return False
        results = [value for value in node.outputs if value.name != ""]
        data_slots = [slot for slot in slots if node.inputs[slot] not in self.sizes]
        if not all(map(self.has_rows, results)) or not self._keeps_rows_apart(node, data_slots):
            return False
        operands = [node.inputs[slot] for slot in data_slots if (node.op, slot) != ("ScatterND", 1)]
        if node.op == "Range" or (node.op in _RESHAPES and node.inputs[0] in self._counters):
            self._counters.update(results)
        is_numbered = node.op == "Range" or not self.numbered.isdisjoint(operands)
        (self.numbered if is_numbered else self.rows).update(results)
        return True

    def _is_shared(self, value: Value, rank: int) -> bool:
        """Whether an operand without rows gives every row of a result of this rank the same."""
        return value not in self and (value.rank < rank or value.shape[0] == 1)

    def _keeps_rows_apart(self, node: Node, slots: list[int]) -> bool:
        op, family, first, rank = node.op, operator(node).family, node.input(0), node.output.rank
        if op == "ConstantOfShape":
            return True
        if first.dtype == TensorProto.STRING and op == "Cast":  # it could fail on a row that is not selected
            return False
        if op == "Range":
            return first.type.data == (0,) and node.inputs[2].type.data == (1,)
        if family is Family.BROADCAST or op == "Expand":
            operands = node.inputs[:1] if op == "Expand" else node.inputs
            return all(self._is_shared(v, rank) or (v in self and v.rank == rank) for v in operands)
        if op == "ScatterND":
            return slots == [0, 1, 2] and self._addresses_own_row(node.inputs[1])
        if op == "Concat":
            return len(slots) == len(node.inputs) and axis_of(node) != 0
        if op == "GatherElements":
            return slots == [0, 1] and axis_of(node) != 0
        if op == "Gather" and slots == [1]:
            return axis_of(node) == 0
        if slots != [0] or any(value in self.sizes for value in node.inputs[1:] if op not in ("Reshape", "Slice")):
            return False
        if family is Family.REDUCE:
            return 0 not in reduced_axes(node)
        if op in _ALONG_AN_AXIS:
            return first.rank > 1 and axis_of(node, _ALONG_AN_AXIS[op]) != 0
        return family is Family.UNARY or op in _RESHAPES or _OTHERS.get(op, lambda node: False)(node)

    def _addresses_own_row(self, indices: Value) -> bool:
        """Whether a ScatterND's indices are (i, c...) in row i, with the same c in every row."""
        parts = concat.inputs if (concat := indices.made_by("Concat")) else [indices]
        if indices.rank < 2 or (concat and axis_of(concat) != indices.rank - 1):
            return False
        return parts[0] in self._counters and parts[0].shape[-1] == 1 and all(map(self._is_uniform, parts[1:]))

    def _is_uniform(self, value: Value) -> bool:
        while value in self and (node := value.made_by(*_RESHAPES)):
            value = node.inputs[0]
        return value not in self or bool(value.made_by("ConstantOfShape"))


def _cumulates_within_rows(node: Node) -> bool:
    (axis,) = node.inputs[1].type.data or (None,)
    return isinstance(axis, int) and axis % node.inputs[0].rank != 0


def _slices_within_rows(node: Node) -> bool:
    ranges = slice_ranges(node)
    return 0 not in ranges and all(isinstance(selected.start, int) for selected in ranges.values())


_OTHERS: dict[str, Callable[[Node], bool]] = {
    "CumSum": _cumulates_within_rows,
    "Gemm": lambda node: not node.attrs.get("transA") and (not node.input(2) or node.inputs[2].rank < 2),
    "MatMul": lambda node: node.inputs[0].rank > 1 and node.inputs[1].rank <= 2,
    "Pad": lambda node: pad_amounts(node)[0] == (0, 0),
    "Slice": _slices_within_rows,
    "Transpose": lambda node: permutation(node)[0] == 0,
}


def _risky_operand(node: Node) -> tuple[int, int] | None:
    """The slot at which a wrong integer makes a node fail, and an integer that is safe there."""
    if node.op in ("Gather", "GatherElements"):
        return 1, 0
    is_division = node.op in ("Div", "Mod") and TensorProto.DataType.Name(node.output.dtype).startswith(("INT", "UINT"))
    return (1, 1) if is_division else None
