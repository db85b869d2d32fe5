"""Time in ONNX Runtime on one core, with the runtime's own rewrites on.

A node costs a call, a pass over its bytes, and its arithmetic. What the runtime fuses, and the copies that it adds,
follow from the state of each operand:

    node                 operand    price                                       result
    a = Conv(x, W)       PLAIN      reorder x into blocks, and the arithmetic   CONV
    b = Relu(a)          CONV       next to nothing, inside the Conv's kernel   BLOCKED
    c = MaxPool(b)       BLOCKED    a pass, in the blocked layout               BLOCKED
    d = Softmax(c)       BLOCKED    reorder c back, and a slow pass             PLAIN
"""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from onnx import TensorProto

from onnxopt.analysis.cost.processors import Processor
from onnxopt.analysis.cost.work import Kind, Work
from onnxopt.analysis.example_sizes import ExampleSizes
from onnxopt.analysis.patterns import Scaling, is_skip_connection
from onnxopt.graph import Node, NotConstant, UnknownRank, Value
from onnxopt.layout import Step
from onnxopt.ops import QUANTIZERS, Family, axis_of, conv_geometry, is_pure, operator, permutation, reduced_axes
from onnxopt.ops.classical import coefficient_bytes
from onnxopt.ops.normalization import COMPOSITE, NORMALIZATIONS, Normalization
from onnxopt.ops.parameters import numbers
from onnxopt.symbolic import less_equal, product
from onnxopt.targets.ort_cpu.reductions import SOFTMAXES, is_better_in_parts

_CALL_NS = 700
_INNER_PRODUCT_SHARE, _WEIGHTS_FIRST_SHARE, _TRANSPOSED_SHARE = 1.3, 1.1, 1.08  # of a plain product's time
_PACKED_WEIGHT_BYTES_PER_NS = 8
_MATRIX_NS = 30  # for each matrix of a batch
_VECTOR_SHARE = 0.4  # of the time to pack a matrix, which a product with a vector reads as it is
_VECTOR_EFFORT = 8  # passes over the rows, for a right operand that is a vector
_KERNEL_COLUMNS = 16  # a matrix kernel takes as long for fewer
_STREAMED_SHARE = 0.8  # of the time to load weights, for a blocked Conv, which reads several streams of them at once
_STREAMED_BYTES = 1 << 19
FEW_ROWS = 8
_UNTAKEN_SHARE = 0.01  # of its time, for a node in a branch that the example sizes do not take
_CACHE_BYTES, _BEYOND_CACHE = 16 << 20, 1.5

# Time relative to a copy of the same bytes.
_EFFORT = {
    "Div": 2, "Pow": 3, "Erf": 3, "Exp": 2, "Where": 3, "Sigmoid": 1.3, "Tanh": 1.3, "onnxopt::Activation": 2,
    "Gelu": 2, "Softmax": 2.3, "LogSoftmax": 2.3, "Resize": 6, "Upsample": 6, "AveragePool": 3, "MaxPool": 2,
    "com.microsoft::SkipLayerNormalization": 14, "com.microsoft::SkipSimplifiedLayerNormalization": 6,
    "PRelu": 15, **dict.fromkeys(NORMALIZATIONS, 4),
}  # fmt: skip
_REORDER, _TRANSPOSE_ROWS, _TRANSPOSE_MATRICES, _TRANSPOSE_ELEMENTS = 1.3, 1.3, 2.2, 12
_NORM_BY_PRODUCTS, _DECOMPOSED_NORM, _SKIP_NORM = 8.3, 35, 25
_NORM_PARTS = 8  # further nodes, where it has to be decomposed
_STRIDED_REDUCTION, _SOFTMAX_IN_PARTS = 12, 12
_SOFTMAX_ROW_NS = 40
_FUSED_INTO_CONV = {"Relu", "LeakyRelu", "Sigmoid", "Tanh", "HardSigmoid", "HardSwish", "Clip"}
_KEEPS_BLOCKS = {"Relu", "Sigmoid", "Tanh", "HardSigmoid", "HardSwish", "Gelu", "onnxopt::Activation"}
_KEEPS_BLOCKS |= {"MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool", "BatchNormalization"}
_SPAN_NS = {"Expand": 20, "Tile": 3, "Where": 24}
_ELEMENTWISE_SPAN_NS = 12
_LONG_SPAN = 64  # elements, from which the calls are a small part of the time


class State(enum.IntEnum):
    CONSTANT = -1
    """Stored, or computed when the runtime loads the model."""
    PLAIN = 0
    PRODUCT = 1
    """The result of a matrix product that can still take a bias."""
    BLOCKED = 2
    """In the channel-blocked layout of the convolution kernels."""
    CONV = 3
    """Blocked, and from a Conv that can still take an addend and an activation."""


class _Price(NamedTuple):
    time: float
    state: State = State.PLAIN
    reads_blocks: bool = False
    """Whether it takes blocked operands as they are. Otherwise they are reordered for it."""


@dataclass(frozen=True)
class Pricer:
    cpu: Processor
    sizes: ExampleSizes
    state_of: Callable[[Value], State]

    def price(self, node: Node, work: Work) -> tuple[int, State]:
        states = [self.state_of(value) for value in node.inputs if value]
        if states and max(states) is State.CONSTANT and node.op not in QUANTIZERS and _is_foldable(node):
            return 0, State.CONSTANT
        try:
            time, state, reads_blocks = self._price(node, work)
        except (NotConstant, UnknownRank, IndexError):
            time, state, reads_blocks = _Price(_CALL_NS + self._pass(work.read + work.written))
        needs_plain_operands = not reads_blocks and work.kind is not Kind.SHAPE
        for value in node.inputs:
            if needs_plain_operands and self.state_of(value) >= State.BLOCKED:
                time += self._reorder(self.sizes.bytes(value)) / min(len(value.uses), 2)
        if state >= State.BLOCKED and len(node.output.uses) < 8 and node.graph.sink in node.output.consumers:
            time += self._reorder(work.written)
        if state is not State.PLAIN and len(node.output.uses) != 1:  # nothing fuses into a value with several readers
            state = State.PLAIN if state is State.PRODUCT else State.BLOCKED
        return int(time if self.sizes.takes(node.graph) else time * _UNTAKEN_SHARE), state

    def stored(self, value: Value) -> State:
        return State.CONSTANT if value.const else State.PLAIN

    def _pass(self, traffic: float) -> float:
        return (traffic + max(traffic - _CACHE_BYTES, 0) * _BEYOND_CACHE) / self.cpu.bytes_per_ns

    def _arithmetic(self, node: Node, work: Work) -> float:
        ramp = 2 * self.cpu.ramp * self.sizes.elements(node.output) if node.attrs.get("group", 1) == 1 else 0
        return (work.flops + ramp) / self.cpu.flops_per_ns

    def _reorder(self, size: int) -> float:
        return _CALL_NS + self._pass(2 * size) * _REORDER

    def _price(self, node: Node, work: Work) -> _Price:
        copy = self._pass(work.read + work.weights + work.written)
        match work.kind:
            case Kind.RESHAPE if not node.graph.owner and node.graph.sink in node.output.consumers:
                return _Price(_CALL_NS + copy)  # a model's output is never a view
            case Kind.SHAPE | Kind.RESHAPE:
                return _Price(_CALL_NS)
            case Kind.TRANSPOSE:
                return _Price(self._transpose(node, copy))
            case Kind.CONV:
                return self._conv(node, work)
            case Kind.PRODUCT:
                return _Price(self._product(node, work), State.PRODUCT if node.op == "MatMul" else State.PLAIN)
        return self._elementwise_or_other(node, work, copy)

    def _elementwise_or_other(self, node: Node, work: Work, copy: float) -> _Price:
        states = [self.state_of(value) for value in node.inputs if value and not value.const]
        is_static_bias = node.op == "Add" and states == [State.PRODUCT] and _is_static(node.output)
        if is_static_bias:  # the MatMul becomes a Gemm
            return _Price(copy / 2)
        if _scaled_product(node):  # a little, so that the number still moves to the smaller operand
            return _Price(copy / 16)
        time = self._own_kernel(node, work, copy)
        if not states or min(states) < State.BLOCKED:
            return _Price(time)
        is_activation = node.op in _FUSED_INTO_CONV or node.attrs.get("function") == "hardswish"
        if State.CONV in states and is_activation:
            return _Price(copy / 4, State.BLOCKED, reads_blocks=True)
        if node.op in ("Add", "Sum", "Mul") and [v.shape for v in node.inputs] == [node.output.shape] * len(states):
            is_residual = node.op != "Mul" and State.CONV in states and len(states) == 2
            if is_residual:
                return _Price(copy / 4, State.CONV, reads_blocks=True)
            return _Price(time, State.BLOCKED, reads_blocks=True)
        if node.op == "Resize" and _is_integer_upsampling(node):
            return _Price(_CALL_NS + copy * 2, State.BLOCKED, reads_blocks=True)
        if node.op in _KEEPS_BLOCKS or (node.op == "Concat" and _joins_whole_blocks(node, self.cpu.block)):
            return _Price(time, State.BLOCKED, reads_blocks=True)
        return _Price(time)

    def _own_kernel(self, node: Node, work: Work, copy: float) -> float:
        time = _CALL_NS + copy * _effort(node) + work.flops * _INNER_PRODUCT_SHARE / self.cpu.flops_per_ns
        time += _broadcast_calls(node, self.sizes)
        if self.cpu.quantizes and work.flops and (work.weights or coefficient_bytes(node)):
            # Its products can be quantized only if it is decomposed.
            time += work.flops / self.cpu.flops_per_ns + coefficient_bytes(node) / self.cpu.weight_bytes_per_ns
        if node.op in SOFTMAXES and not is_better_in_parts(node):
            row_length = max(self.sizes.dim(node.output.shape[axis_of(node, -1)]), 1)
            time += _SOFTMAX_ROW_NS * self.sizes.elements(node.output) / row_length
        if node.op == COMPOSITE and _effort(node) > _EFFORT[COMPOSITE]:
            time += _NORM_PARTS * _CALL_NS
        if node.op == COMPOSITE and node.output.dtype != TensorProto.FLOAT:  # two Casts, the scale and the bias
            time += 4 * (_CALL_NS + 2 * copy)
        return time

    def _transpose(self, node: Node, copy: float) -> float:
        perm, reader = permutation(node), node.output.sole_consumer
        if perm == (0, 2, 3, 1) and self.state_of(node.inputs[0]) >= State.BLOCKED:
            return 0  # part of leaving the blocked layout
        if perm == (0, 3, 1, 2) and reader and reader.op == "Conv" and self.cpu.block:
            return 0  # part of entering it
        batch, operand = range(len(perm) - 2), node.output
        if reader and (scaled := _scaled_product(reader)):
            reader, operand = scaled, reader.output
        if reader and reader.op in ("MatMul", "Gemm") and perm[:-2] in (tuple(batch), tuple(a + 1 for a in batch)):
            is_packed_anyway = reader.op == "MatMul" and reader.inputs[1] is operand and len(perm) > 2
            return 0 if is_packed_anyway and perm[0] == 0 else copy / 2  # the product reads it transposed
        steps = Step.of(node.inputs[0].shape, perm)
        order = steps[0].perm if steps else (0,)
        if order[-1] == len(order) - 1:
            return _CALL_NS + copy * _TRANSPOSE_ROWS
        return _CALL_NS + copy * (_TRANSPOSE_MATRICES if order in ((1, 0), (0, 2, 1)) else _TRANSPOSE_ELEMENTS)

    def _product(self, node: Node, work: Work) -> float:
        cpu, sizes = self.cpu, self.sizes
        are_weights = [self.state_of(value) is State.CONSTANT for value in node.inputs]
        weights = sum(sizes.bytes(v) for v, is_weight in zip(node.inputs, are_weights, strict=True) if is_weight)
        time = self._arithmetic(node, work) * (_WEIGHTS_FIRST_SHARE if are_weights[0] else 1)
        time *= _TRANSPOSED_SHARE if node.attrs.get("transA") else 1
        loads = 2 if are_weights[0] and node.op != "Einsum" else 1  # weights on the left are not prepacked
        time += weights / cpu.weight_bytes_per_ns * loads
        if cpu.quantizes and _has_integer_kernel(node, are_weights):
            time *= cpu.integer_share
        time += _CALL_NS + self._pass(work.read + work.weights - weights + work.written)
        if node.op == "Einsum":
            time += 2 * weights / cpu.weight_bytes_per_ns  # it packs them on every run
            return time + _CALL_NS * 4 + self._pass(2 * work.moved) * _TRANSPOSE_ROWS * 0.9
        if node.input(2):  # a bias costs the same here as in the Add that is fused into a MatMul
            time += self._pass(2 * work.written) / 2
        if node.op == "MatMul" and node.inputs[1].rank > 2:
            time += self._batch(node, work, are_weights[1])
        if node.op == "MatMul" and node.inputs[1].rank == 1:  # a call for each row
            time += sizes.elements(node.output) * _MATRIX_NS + _VECTOR_EFFORT * self._pass(work.read)
        return time

    def _batch(self, node: Node, work: Work, has_weights: bool) -> float:
        """What a batched product costs beyond its arithmetic: a call for each matrix, which packs its right operand."""
        sizes, (left, right) = self.sizes, node.inputs
        rows, columns = sizes.dim(left.shape[-2]) if left.rank > 1 else 1, sizes.dim(right.shape[-1])
        matrices = sizes.elements(node.output) // max(rows * columns, 1)
        rate = _PACKED_WEIGHT_BYTES_PER_NS if has_weights else self.cpu.packed_bytes_per_ns
        packing = 4 * sizes.dim(product(right.shape[-2:])) / rate
        if 1 in (rows, columns) and not _takes_scale(node):
            return matrices * (_MATRIX_NS + packing * rows * _VECTOR_SHARE)
        idle_columns = max(_KERNEL_COLUMNS - columns, 0)
        return matrices * (_MATRIX_NS + packing) + work.flops * idle_columns / max(columns, 1) / self.cpu.flops_per_ns

    def _conv(self, node: Node, work: Work) -> _Price:
        cpu, sizes, (x, weight), group = self.cpu, self.sizes, node.inputs[:2], conv_geometry(node).group
        channels, taps = sizes.dim(x.shape[1]), sizes.elements(weight) // sizes.dim(weight.shape[0] * weight.shape[1])
        is_stored = self.state_of(weight) is State.CONSTANT
        if is_stored and not weight.const:  # the runtime folds it
            work = work._replace(read=work.read - sizes.bytes(weight), weights=work.weights + sizes.bytes(weight))
        loading = work.weights / cpu.weight_bytes_per_ns
        is_blocked = cpu.block and is_stored and _has_blocked_kernel(node, channels, cpu.block)
        is_projection = taps == group == 1 and less_equal(x.shape[0], 1)  # each image would load the weights again
        if is_blocked and is_projection and waits_for_weights(x, 1, weight, sizes):
            loading *= _STREAMED_SHARE
        time = _CALL_NS + self._pass(work.read + work.written) + loading / min(len(weight.uses), 2)
        arithmetic = self._arithmetic(node, work)
        if is_blocked:
            width, filters = sizes.dim(node.output.shape[3]), sizes.dim(weight.shape[0])
            arithmetic *= cpu.blocked_share * (1 + 0.7 / width if taps > 1 else 1)
            arithmetic *= (filters + -filters % cpu.block) / filters
            is_read_as_is = self.state_of(x) >= State.BLOCKED or (channels < cpu.block and group == 1)
            entering = 0 if is_read_as_is else self._reorder(work.read) / min(len(x.uses), 3)
            return _Price(time + arithmetic + entering, State.CONV, reads_blocks=True)
        # Elsewhere the windows are copied into a matrix, one group at a time.
        windowed, other = (x, node.output) if node.op == "ConvTranspose" else (node.output, x)
        unfolded = 4 * sizes.elements(windowed) // sizes.dim(windowed.shape[1]) * taps * sizes.dim(other.shape[1])
        effort = 4 * (x.rank - 2) if node.op == "ConvTranspose" else 1.5 if taps > 1 else 0
        return _Price(time + arithmetic + 2 * loading + self._pass(2 * unfolded) * effort + 100 * group)


def waits_for_weights(x: Value, channel_axis: int, weight: Value, sizes: ExampleSizes) -> bool:
    """Whether a projection has so few rows, and so many weights, that its time goes into loading those."""
    has_few_rows = sizes.elements(x) <= FEW_ROWS * sizes.dim(x.shape[channel_axis])
    return has_few_rows and sizes.bytes(weight) >= _STREAMED_BYTES


def _has_integer_kernel(product: Node, are_weights: list[bool]) -> bool:
    is_plain = product.op != "Einsum" and not product.attrs.get("transA")
    return is_plain and are_weights[1] and product.inputs[1].rank == 2


def _is_static(value: Value) -> bool:
    return all(isinstance(dim, int) for dim in value.shape)


def _takes_scale(product: Node) -> bool:
    """Whether the runtime fuses a number into a MatMul, which then does without its kernel for vectors."""
    neighbours = (product.inputs[0].producer, product.inputs[1].producer, product.output.sole_consumer)
    return any(map(Scaling.of, neighbours))


def _scaled_product(node: Node) -> Node | None:
    """The MatMul that takes this node into its own kernel, as the scale of an operand."""
    reader = node.output.sole_consumer if Scaling.of(node) else None
    return reader if reader and reader.op == "MatMul" and node.output.dtype == TensorProto.FLOAT else None


def _is_foldable(node: Node) -> bool:
    return bool(node.outputs) and not node.subgraphs and is_pure(node)


def _has_blocked_kernel(node: Node, channels: int, block: int) -> bool:
    x, weight = node.inputs[:2]
    if node.op != "Conv" or x.rank != 4 or x.dtype != TensorProto.FLOAT:
        return False
    if node.attrs.get("group", 1) == 1:
        return channels < block or not channels % 4
    return not channels % 4 if weight.shape[1] == 1 else not numbers(weight.shape)[1] % block


def _effort(node: Node) -> float:
    effort = _EFFORT.get(node.op, 1)
    if is_better_in_parts(node):
        return _SOFTMAX_IN_PARTS
    if node.op in SOFTMAXES and node.graph.opset >= 13 and axis_of(node, -1) != node.output.rank - 1:
        is_next_to_last = axis_of(node, -1) == node.output.rank - 2  # the runtime swaps it with the last, and back
        return effort + 2 * (_TRANSPOSE_MATRICES if is_next_to_last else _TRANSPOSE_ELEMENTS)
    if node.op == COMPOSITE and (norm := Normalization.of(node)) and not norm.is_trailing(node.output.rank):
        return _NORM_BY_PRODUCTS if norm.axes == (node.output.rank - 2,) else _DECOMPOSED_NORM
    if operator(node).family is Family.REDUCE and node.inputs[0].rank - 1 not in reduced_axes(node):
        return _STRIDED_REDUCTION
    if node.op in NORMALIZATIONS and is_skip_connection(node.inputs[0].producer):
        return _SKIP_NORM
    return effort


def _is_integer_upsampling(node: Node) -> bool:
    before, after = node.inputs[0].shape, node.output.shape
    has_kernel = node.attrs.get("mode") == "linear" or node.attrs.get("coordinate_transformation_mode") == "asymmetric"
    pairs = zip(before, after, strict=True)
    return has_kernel and all(any(new == old * factor for factor in range(1, 33)) for old, new in pairs)


def _joins_whole_blocks(node: Node, block: int) -> bool:
    return axis_of(node) == 1 and all(isinstance(c := value.shape[1], int) and not c % block for value in node.inputs)


def _broadcast_calls(node: Node, sizes: ExampleSizes) -> int:
    """The nanoseconds that broadcasting costs beyond its bytes.

    The kernels make one call for each span: a part of the result over which each operand is contiguous or one element.
    So x[N, 4] + y[4] takes ten times as long as the sum of two whole tensors.
    """
    if node.op in ("Expand", "Tile"):
        operands = node.inputs[:1]
    elif operator(node).family is Family.BROADCAST:
        operands = node.inputs
    else:
        return 0
    count = sizes.elements(node.output)
    partial = [value for value in operands if 1 < sizes.elements(value) < count]
    if not partial:
        return 0
    length = min(_span(value, node, sizes) for value in partial)
    if length >= _LONG_SPAN:
        return 0
    return count // length * _SPAN_NS.get(node.op, _ELEMENTWISE_SPAN_NS)


def _span(operand: Value, node: Node, sizes: ExampleSizes) -> int:
    """The elements in the result's last axes along all of which an operand varies, or along none."""
    full = [sizes.dim(dim) for dim in node.output.shape]
    own = [1] * (len(full) - operand.rank) + [sizes.dim(dim) for dim in operand.shape]
    axes = [(size, dim == size) for dim, size in zip(reversed(own), reversed(full), strict=False) if size > 1]
    length = 1
    for size, varies in axes:
        if varies != axes[0][1] or (node.op == "Tile" and not varies):  # Tile copies even single elements
            break
        length *= size
    return length
