"""Finding an LSTM or GRU that an exporter has unrolled into its steps.

h1 = cell(x1 @ W + h0 @ R + b)      A cell is matched backwards from its hidden state, down to its gates' sums.
h2 = cell(x2 @ W + h1 @ R + b)      From h3, each earlier step is the operand that is a cell with the same weights.
h3 = cell(x3 @ W + h2 @ R + b)      The weights that h2 applies to h1 are R, which tells states from inputs.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from onnxopt.analysis import walks
from onnxopt.analysis.patterns import both_orders
from onnxopt.graph import Array, Node, Value
from onnxopt.ops import axis_of, split_sizes
from onnxopt.ops.parameters import numbers
from onnxopt.passes.recognition.polynomials import expand, matches, variables
from onnxopt.passes.rules import Refusal

_DEPTH = 8


class Columns(NamedTuple):
    """Some columns of a constant matrix, or of a bias."""

    constant: Value
    is_transposed: bool
    start: int

    def of(self, array: Array, width: int) -> Array:
        return (array.T if self.is_transposed else array)[..., self.start : self.start + width]


class ProductSum(NamedTuple):
    """The sum of x @ W over some values x, and of biases."""

    products: tuple[tuple[Value, Columns], ...]
    biases: tuple[Columns, ...]


def product_sum(value: Value, start: int = 0, depth: int = _DEPTH) -> ProductSum | None:
    """Columns of a matrix from `start` on, as an affine function."""
    node = value.producer
    if value.const:
        is_bias = value.rank and value.shape[:-1] in ((), (1,))
        return ProductSum((), (Columns(value, False, start),)) if is_bias else None
    if not node or not depth or value.rank != 2:
        return None
    if node.op == "Split" and axis_of(node) == 1:
        offset = sum(numbers(split_sizes(node))[: node.outputs.index(value)])
        return product_sum(node.inputs[0], start + offset, depth - 1)
    if node.op in ("MatMul", "Gemm") and node.inputs[1].const and node.inputs[1].rank == 2:
        if node.attrs.get("transA") or node.attrs.get("alpha", 1) != 1 or node.attrs.get("beta", 1) not in (0, 1):
            return None
        own = ((node.inputs[0], Columns(node.inputs[1], bool(node.attrs.get("transB")), start)),)
        addends = node.inputs[2:] if node.attrs.get("beta", 1) else []
    elif node.op in ("Add", "Sum"):
        own, addends = (), node.inputs  # type: ignore[assignment]
    else:
        return None
    parts = [product_sum(v, start, depth - 1) if v.shape[-1:] == value.shape[-1:] else None for v in addends if v]
    known = [part for part in parts if part]
    if len(known) < len(parts):
        return None
    return ProductSum(own + sum((part.products for part in known), ()), sum((part.biases for part in known), ()))


class Cell(NamedTuple):
    gates: tuple[ProductSum, ...]
    """In the operator's order. A GRU's candidate is two: the part outside the reset gate, and the part within."""
    states: tuple[Value, ...]
    """What it takes over from the step before, besides the hidden state that its gates read."""
    results: tuple[Value, ...]
    """The hidden state, and then the others."""

    @property
    def weights(self) -> object:
        return [(Counter(columns for _, columns in gate.products), Counter(gate.biases)) for gate in self.gates]


class Unrolled(NamedTuple):
    steps: list[Cell]
    inputs: list[Value]
    """One for each step."""
    states: list[Value]
    """What the first step starts from: the hidden state, and then the others."""


def _term(value: Value, h: Value) -> ProductSum | None:
    """The value as a sum of products, if it has the hidden state's shape and so is not broadcast."""
    return product_sum(value) if value.type.shape == h.shape else None


def _gate(value: Value, op: str, h: Value) -> ProductSum | None:
    node = value.made_by(op)
    return _term(node.inputs[0], h) if node else None


def _factors(value: Value, op: str) -> tuple[Value, Value] | None:
    """(a, b) if the value is a * b with a made by `op`."""
    return next(((a, b) for a, b in both_orders(value.made_by("Mul")) if a.made_by(op)), None)


def lstm_cell(h: Value) -> Cell | None:
    """h = σ(o) * tanh(c), with c = σ(f) * c₀ + σ(i) * tanh(g)."""
    output = _factors(h, "Sigmoid")
    squash = output[1].made_by("Tanh") if output else None
    update = squash.inputs[0].made_by("Add") if squash else None
    for kept, added in both_orders(update):
        old, new = _factors(kept, "Sigmoid"), _factors(added, "Sigmoid")
        if output and update and old and new:
            gates = [_gate(v, "Sigmoid", h) for v in (new[0], output[0], old[0])] + [_gate(new[1], "Tanh", h)]
            if all(gates) and old[1].shape == h.shape:
                return Cell(tuple(filter(None, gates)), (old[1],), (h, update.output))
    return None


def gru_cell(h: Value) -> Cell | None:
    """h = (1 - z) * n + z * h₀, with n = tanh(a + r * b)."""
    blend = expand(h) if h.made_by("Add", "Sub") else {}
    roles = {gate.op if (gate := value.made_by("Sigmoid", "Tanh")) else "": value for value in variables(blend)}
    if len(roles) != 3:
        return None
    z, n, previous = roles["Sigmoid"], roles["Tanh"], roles[""]
    total = n.producer.inputs[0].made_by("Add") if n.producer else None
    if not total or not matches(blend, {(n,): 1, (z, n): -1, (z, previous): 1}, h.dtype):
        return None
    for outside, reset in both_orders(total):
        if inside := _factors(reset, "Sigmoid"):
            gates = [_gate(z, "Sigmoid", h), _gate(inside[0], "Sigmoid", h), _term(outside, h), _term(inside[1], h)]
            if all(gates) and gates[3] and [x for x, _ in gates[3].products] == [previous]:
                return Cell(tuple(filter(None, gates)), (), (h,))
    return None


def _operands(cell: Cell) -> list[Value]:
    return list(dict.fromkeys(x for gate in cell.gates for x, _ in gate.products))


def _earlier(cell: Cell, read: Callable[[Value], Cell | None]) -> Cell | None:
    """The previous step, if it has the same weights and its results are this cell's states."""
    steps = (read(value) for value in _operands(cell))
    return next((s for s in steps if s and s.weights == cell.weights and s.results[1:] == cell.states), None)


def _is_recurrent(product: Node, cell: Cell) -> bool:
    return any(columns.constant is product.inputs[1] for gate in cell.gates for _, columns in gate.products)


def _inputs_and_hidden_states(steps: Sequence[Cell]) -> tuple[list[Value], list[Value]]:
    """A step's hidden state is the operand with the weights that step 2 applies to the result of step 1."""
    first_result = steps[0].results[0]
    recurrent = [{columns for x, columns in gate.products if x is first_result} for gate in steps[1].gates]
    inputs, hidden = [], []
    for step in steps:
        gates = zip(step.gates, recurrent, strict=True)
        roles = {(columns in wanted, x) for gate, wanted in gates for x, columns in gate.products}
        hidden += [x for is_hidden, x in roles if is_hidden]
        inputs += [x for is_hidden, x in roles if not is_hidden]
    return inputs, hidden


def ending_in(last: Cell, read: Callable[[Value], Cell | None], root: Node) -> Unrolled | Refusal:
    """All the steps up to the last, whose hidden state `root` makes."""
    h = root.output
    if any(reader.op in ("MatMul", "Gemm") and _is_recurrent(reader, last) for reader in h.consumers):
        return Refusal("a later step follows")
    steps = [last]
    while step := _earlier(steps[-1], read):
        steps.append(step)
    steps.reverse()
    if len(steps) < 2 or any(len(_operands(step)) != 2 for step in steps):
        return Refusal("it is a single step, or has other inputs")
    if any(result.producer and result.producer.graph is not root.graph for result in steps[0].results):
        return Refusal("the first step is outside the branch or the loop")
    inputs, hidden = _inputs_and_hidden_states(steps)
    if hidden[1:] != [step.results[0] for step in steps[:-1]] or len(inputs) != len(steps):
        return Refusal("the steps do not read their states alike")
    states = [hidden[0], *steps[0].states]
    input_shape = (h.shape[0], inputs[0].shape[1])
    if any(state.shape != h.shape for state in states) or any(x.shape != input_shape for x in inputs):
        return Refusal("a state or an input is broadcast")
    results = {result for step in steps for result in step.results}
    if not results.isdisjoint(walks.reachable(inputs, walks.operands)):
        return Refusal("an input depends on an earlier step")
    return Unrolled(steps, inputs, states)
