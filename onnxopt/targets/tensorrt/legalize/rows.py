"""Proves that a computation treats the rows of its operands one by one, however many there are."""

from __future__ import annotations

from collections.abc import Callable

from onnx import TensorProto

from onnxopt.graph import Node, Value
from onnxopt.ops import Family, axis_of, operator, pad_amounts, permutation, reduced_axes, slice_ranges
from onnxopt.symbolic import Atom, Dim, symbols
from onnxopt.targets.tensorrt.limits.size_origins import SIZE_OPERANDS

_ALONG_AN_AXIS = {"Concat": 0, "Gather": 0, "GatherElements": 0, "Hardmax": -1, "LayerNormalization": -1, "Split": 0}
_ALONG_AN_AXIS |= {"LogSoftmax": -1, "Softmax": -1, "TopK": -1}
_RESHAPES = ("Expand", "Flatten", "Reshape", "Squeeze", "Unsqueeze")


class Rows:
    """The tensors whose first dimension is `count`, and whose row i depends on nothing but row i of some sources.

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


def risky_operand(node: Node) -> tuple[int, int] | None:
    """The slot at which a wrong integer makes a node fail, and an integer that is safe there."""
    if node.op in ("Gather", "GatherElements"):
        return 1, 0
    is_division = node.op in ("Div", "Mod") and TensorProto.DataType.Name(node.output.dtype).startswith(("INT", "UINT"))
    return (1, 1) if is_division else None
