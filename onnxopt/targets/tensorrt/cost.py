"""Kernels, activation traffic and arithmetic in a TensorRT engine, as its builder's kernel lists show them.

Elementwise work, reductions and copies fuse into one generated kernel. A matrix kernel takes elementwise work on its
result and reads strided operands. Attention is one kernel, which needs a copy of each operand that had a bias added.
A value's `Place` says which kernel is still open for its reader to join:

    node                 operand     price                                     result
    a = MatMul(x, W)     MEMORY      a kernel, its traffic and arithmetic      EPILOGUE
    b = Relu(a)          EPILOGUE    next to nothing, and `a` is not stored    EPILOGUE
    c = Transpose(b)     EPILOGUE    a view, so only its strides change        MEMORY
    d = Softmax(c)       MEMORY      a new kernel                              GENERATED
    e = Mul(d, y)        GENERATED   reading y, and `d` is not stored          GENERATED
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from onnxopt.analysis.attention import feeds_attention, is_attention_product, multiplies_activations
from onnxopt.analysis.cost.model import MOST_SIBLINGS, Launches
from onnxopt.analysis.cost.processors import Processor
from onnxopt.analysis.cost.work import Kind, Work
from onnxopt.analysis.example_sizes import ExampleSizes
from onnxopt.analysis.patterns import Scaling
from onnxopt.analysis.views import view_strides
from onnxopt.graph import Node, NotConstant, UnknownRank, Value
from onnxopt.layout.strides import Strides, contiguous, reshaped
from onnxopt.ops import axis_of, permutation
from onnxopt.ops.crossing import SHUFFLE_OPS
from onnxopt.ops.normalization import COMPOSITE
from onnxopt.symbolic import product
from onnxopt.targets.tensorrt.limits.control_flow import RECURRENT

HEAD_MULTIPLE = 8  # heads of another size are padded for the attention kernel, and its result is cut back
_COPIES_PER_RESIZED_AXIS = 3
_PRODUCTS = ("MatMul", "Gemm", "Conv")
_KERNEL_NS = 3000
_BYTES_PER_NS = 2000  # of fp32 values, most of which an engine holds in half the space
_FLOPS_PER_NS = 150_000
_FUSED_NS, _FUSED_SHARE = 100, 0.05  # a fused node costs this time and this share of its traffic, and is not free


class Place(enum.Enum):
    MEMORY = "stored, or a view of what is"
    EPILOGUE = "in a matrix kernel, which can take more elementwise work"
    FLATTENED = "in a matrix kernel that merged its rows, which can only take a bias, ReLU or GELU"
    GENERATED = "in a generated kernel, which can take more of anything but a matrix product"
    SCORES = "in a product of activations that may turn out to be attention"
    PROBABILITIES = "in an attention kernel, past the Softmax"
    ATTENDED = "written by an attention kernel, in any order that its reader likes"


class Origin(enum.Enum):
    ANY = "none of the others"
    UNBIASED = "a projection with nothing added"
    BIASED = "a projection with something added"
    SIBLING = "one of several projections of one input, which TensorRT merges and which then take no epilogue"
    BIASED_SIBLING = "a sibling that had something added, which costs all siblings a copy"
    CONVOLVED = "a convolution, which can write its channels straight into a Concat's result"


class State(NamedTuple):
    place: Place
    strides: Strides | None = None
    """None if contiguous."""
    origin: Origin = Origin.ANY
    is_reduced: bool = False
    """Whether its generated kernel has done a reduction, after which it cannot reorder the rows."""


STORED, _GENERATED = State(Place.MEMORY), State(Place.GENERATED)
_FREE = Launches()


@dataclass(frozen=True)
class Pricer:
    host: Processor
    sizes: ExampleSizes
    state_of: Callable[[Value], State]

    def price(self, node: Node, work: Work) -> tuple[Launches, State]:
        if work.kind is Kind.SHAPE:
            return _FREE, STORED
        operands = [(value, self.state_of(value)) for value in dict.fromkeys(node.inputs) if value and not value.const]
        operands = [(value, state) for value, state in operands if value.type.data is None]
        try:
            if not operands:
                return _FREE, STORED
            if work.kind in (Kind.PRODUCT, Kind.CONV):
                time, state = _matrix(node, work, operands, self.sizes)
            elif work.kind in (Kind.RESHAPE, Kind.TRANSPOSE):
                time, state = _shuffle(node, work, operands[0][1])
            else:
                time, state = _generated(node, work, operands, self.sizes)
                time += _kernel(0) * _copied_sizes(node)
        except (NotConstant, UnknownRank, IndexError):
            time, state = _kernel(work.read + work.written), STORED
        if state.place in (Place.EPILOGUE, Place.FLATTENED, Place.SCORES) and len(node.output.uses) > 1:
            state = state._replace(place=Place.MEMORY)
        elif state.is_reduced and _is_multiplied_and_kept(node.output):
            state = State(Place.MEMORY, None, state.origin)
        return time, state

    def stored(self, value: Value) -> State:
        return STORED


def _is_multiplied_and_kept(value: Value) -> bool:
    """Whether a kernel must end here for a product, so that the other readers, such as a residual, come too late."""
    return 1 < len(value.uses) <= MOST_SIBLINGS + 1 and any(reader.op in _PRODUCTS for reader, _ in value.uses)


def _kernel(traffic: float) -> Launches:
    return Launches(_KERNEL_NS + traffic / _BYTES_PER_NS, 1)


def _copied_sizes(node: Node) -> int:
    """A Resize that is not channels-first becomes index arithmetic, and its dynamic sizes are copied in one by one."""
    if node.op != "Resize" or node.inputs[0].shape[:2] == node.output.shape[:2]:
        return 0
    pairs = zip(node.inputs[0].shape, node.output.shape, strict=True)
    return _COPIES_PER_RESIZED_AXIS * sum(old != new and not isinstance(old, int) for old, new in pairs)


def _copies(values: Iterable[Value], sizes: ExampleSizes) -> Launches:
    return sum((_kernel(2 * sizes.bytes(value)) for value in values), _FREE)


def _shuffle(node: Node, work: Work, source: State) -> tuple[Launches, State]:
    fused = Launches(work.moved * _FUSED_SHARE / _BYTES_PER_NS)
    if source.place is Place.ATTENDED and not _is_attention_order(node):
        return _kernel(2 * work.written), _GENERATED
    if source.place is Place.PROBABILITIES and work.moved:  # the attention falls apart, with copies between the parts
        return _kernel(2 * work.written) * 5, _GENERATED
    is_past_reduction = source.is_reduced and work.moved
    if is_past_reduction:
        source = State(Place.MEMORY, None, source.origin)
    if source.place in (Place.GENERATED, Place.ATTENDED):
        return fused, source
    if work.kind is Kind.RESHAPE and source.strides is None:
        ends_kernel = source.place in (Place.EPILOGUE, Place.FLATTENED)
        return _FREE, source._replace(place=Place.MEMORY) if ends_kernel else source
    strides = view_strides(node, source.strides)
    if strides is None:
        return _kernel(2 * work.written), _GENERATED
    if strides == contiguous(node.output.shape):
        return fused, State(Place.MEMORY, None, source.origin)
    is_output = work.moved and node.output.sole_consumer is node.graph.sink  # which no view can stand for
    if is_output and is_past_reduction:
        return _kernel(2 * work.moved), _GENERATED
    time = Launches(2 * work.moved / _BYTES_PER_NS) if is_output else fused
    return time, State(Place.MEMORY, strides, source.origin)


def _is_attention_order(node: Node) -> bool:
    """The kernel has one stride for the batch and the heads, and a product reads only the heads as channels."""
    before, after = ([dim for dim in value.shape if dim != 1] for value in (node.inputs[0], node.output))
    if node.op != "Transpose":
        return len(before) - len(after) < 2 or node.output.shape[-1] == before[-1] * before[-2]
    return len(before) < 4 or permutation(node)[0] == node.output.rank - 2


def _generated(
    node: Node, work: Work, operands: list[tuple[Value, State]], sizes: ExampleSizes
) -> tuple[Launches, State]:
    traffic = work.read + work.written
    if work.kind is Kind.OTHER:
        steps = sizes.dim(node.inputs[0].shape[0]) * 8 if node.op in RECURRENT else 1  # a loop, with its upkeep
        return _kernel(0) * steps + traffic / _BYTES_PER_NS + work.flops / _FLOPS_PER_NS, STORED
    if is_scale_of_heads(node) and operands[0][1].strides is not None and operands[0][1].origin is Origin.SIBLING:
        return Launches(_FUSED_NS), operands[0][1]  # the product takes it
    if node.op in ("Expand", "Tile") and _are_indices(node.output):
        return Launches(_FUSED_NS), STORED
    if node.op == "Split" and _is_cut_from_weights(node, operands[0][1]):
        return _FREE, State(Place.MEMORY, view_strides(node, operands[0][1].strides))
    if node.op == "Split" and operands[0][1].origin is Origin.CONVOLVED:
        return _copies((part for part in node.outputs if part.uses), sizes), _GENERATED
    if node.op == "Concat" and _is_written_in_place(node, operands):
        return Launches(_FUSED_NS), State(Place.MEMORY, _channels_last(node.output))
    is_pointwise, reduces = work.kind is Kind.POINTWISE, work.kind is Kind.REDUCTION
    is_epilogue = is_pointwise and any(state.place is Place.EPILOGUE for _, state in operands)
    if is_epilogue and any(map(_is_chunk, node.inputs)):
        return _kernel(traffic), State(Place.EPILOGUE)  # a matrix kernel reads a chunk only once it is copied out
    places = _joinable_places(node, work, operands)
    if node.op == COMPOSITE and not _normalizes_rows(node):
        return _kernel(traffic) * 2, State(Place.GENERATED, is_reduced=True)
    largest_first = sorted(operands, key=lambda operand: -sizes.elements(operand[0]))  # a mask comes last
    for place in places:
        for value, state in largest_first:
            if state.place is place and (place is not Place.EPILOGUE or value.shape == node.output.shape):
                return _joining(node, work, value, operands, sizes)
    biases_sibling = is_pointwise and any(state.origin is Origin.SIBLING for _, state in operands)
    origin = Origin.BIASED_SIBLING if biases_sibling else Origin.ANY
    return _kernel(traffic * (1 + _FUSED_SHARE)), State(Place.GENERATED, None, origin, reduces)


def _joinable_places(node: Node, work: Work, operands: list[tuple[Value, State]]) -> list[Place]:
    """The kinds of open kernel that the node can join, in the order that TensorRT prefers."""
    if work.kind is Kind.POINTWISE:
        if any(value.made_by("Conv") for value, _ in operands):
            places = [Place.EPILOGUE, Place.GENERATED]
        elif len(node.output.consumers) > 1:  # it has to be stored, as the residual stream before a norm
            places = [Place.PROBABILITIES, Place.SCORES, Place.EPILOGUE, Place.GENERATED]
        else:
            places = [Place.PROBABILITIES, Place.SCORES, Place.GENERATED, Place.EPILOGUE]
        return [*places, Place.FLATTENED] if _is_plain_epilogue(node) else places
    if node.op == "Softmax" and axis_of(node, -1) == node.output.rank - 1:
        has_one_head = product(node.output.shape[:-2]) == 1  # in the whole batch, which is never fused
        return [Place.GENERATED] if has_one_head else [Place.SCORES, Place.GENERATED]
    if operands[0][1].is_reduced and _picks_rows(node):
        return []
    return [Place.GENERATED]


def is_scale_of_heads(node: Node) -> bool:
    """Whether a node multiplies an operand of a product of activations by a number."""
    is_scale = node.op == "Mul" and Scaling.of(node) is not None
    return is_scale and all(map(multiplies_activations, node.output.consumers))


def _are_indices(value: Value) -> bool:
    """Whether only GatherElements read a value, which repeat their indices in their own kernels."""
    return all(reader.op == "GatherElements" and slot == 1 for reader, slot in value.uses)


def _picks_rows(node: Node) -> bool:
    if node.op == "Slice":
        return node.inputs[0].shape[:-1] != node.output.shape[:-1]
    return node.op in ("Gather", "GatherElements", "GatherND")


def _is_written_in_place(concat: Node, operands: list[tuple[Value, State]]) -> bool:
    """Whether a Concat joins the channels of distinct convolutions, whose results nothing cuts."""
    if concat.output.rank != 4 or axis_of(concat) != 1 or len(operands) != len(concat.inputs):
        return False
    is_cut = any(reader.op in ("Split", "Slice") for value in concat.inputs for reader, _ in value.uses)
    return not is_cut and all(state.origin is Origin.CONVOLVED for _, state in operands)


def _joining(
    node: Node, work: Work, joined: Value, operands: list[tuple[Value, State]], sizes: ExampleSizes
) -> tuple[Launches, State]:
    """The price of a node in the kernel that makes `joined`, less the traffic that this saves."""
    state = dict(operands)[joined]
    not_read = sum(sizes.bytes(value) for value, other in operands if other.place in (state.place, Place.GENERATED))
    not_written = sizes.bytes(joined) if len(joined.uses) == 1 else 0
    traffic = work.read + work.written
    time = Launches(_FUSED_NS + (traffic - (not_read + not_written) + traffic * _FUSED_SHARE) / _BYTES_PER_NS)
    if node.op == "Softmax" and state.place is Place.SCORES:
        return time, state._replace(place=Place.PROBABILITIES)
    origin = Origin.BIASED if state.origin is Origin.UNBIASED else state.origin
    return time, state._replace(origin=origin, is_reduced=state.is_reduced or work.kind is Kind.REDUCTION)


def _normalizes_rows(node: Node) -> bool:
    """Whether the normalized axes are contiguous, as an image's channels are between convolutions."""
    axes, rank = node.attrs["axes"], node.output.rank
    return axes[0] == rank - len(axes) or (rank == 4 and axes == (1,))


def _is_matrix(x: Value, strides: Strides, is_of_rows: bool) -> bool:
    """Whether a product with weights can read a strided operand as it is."""
    if is_of_rows and x.rank > 2 and strides[-1] == 1:
        return reshaped(x.shape, strides, (product(x.shape[:-1]), x.shape[-1])) is not None
    return 1 in strides[-2:]


def _is_chunk(value: Value) -> bool:
    view = value.made_by("Reshape", "Squeeze")
    return bool((view.inputs[0] if view else value).made_by("Split"))


def _is_cut_from_weights(split: Node, source: State) -> bool:
    """TensorRT turns a Split of an unbiased product into siblings, and so too of a biased one before attention,
    unless it cuts the heads. After a Transpose it is one kernel for all the parts."""
    if source.strides is not None and feeds_attention(split.output):
        return False
    if source.origin is not Origin.BIASED or not feeds_attention(split.output):
        return source.origin is Origin.UNBIASED
    x, axis = split.inputs[0], axis_of(split)
    return not (x.made_by(*SHUFFLE_OPS) and x.rank > 3 and split.output.shape[axis] != 1)


def _matrix(node: Node, work: Work, operands: list[tuple[Value, State]], sizes: ExampleSizes) -> tuple[Launches, State]:
    x, source = operands[0]
    arithmetic = work.flops / _FLOPS_PER_NS + work.weights / _BYTES_PER_NS
    time = _kernel(work.read + work.written + work.moved * _FUSED_SHARE) + arithmetic
    if node.input(2):  # a bias costs nearly what the fused Add does that it stands for
        time += 0.9 * _FUSED_NS + 2 * work.written * _FUSED_SHARE / _BYTES_PER_NS
    is_of_rows = work.kind is Kind.PRODUCT and x is node.inputs[0] and not node.attrs.get("transA")
    if not is_of_rows and work.weights and (source.place is Place.ATTENDED or feeds_attention(node.output)):
        time += _kernel(2 * work.written) * 1.5  # attention reads and writes rows of channels
    if work.kind is Kind.CONV:
        return _convolution(node, work, time, x, source)
    if len(operands) > 1 and not node.inputs[1].const:
        return _of_activations(node, time, operands, sizes)
    if is_of_rows and _is_one_row(x) and source.place is Place.GENERATED and not source.is_reduced:
        time -= _kernel(work.read)  # a vector times a matrix is a generated reduction
    if source.strides is not None and not _is_matrix(x, source.strides, is_of_rows):
        time += _kernel(2 * work.read)
    return _with_weights(node, work, time, x, sizes)


def _is_one_row(x: Value) -> bool:
    return all(dim == 1 for dim in x.shape[:-1])


def _convolution(node: Node, work: Work, time: Launches, x: Value, source: State) -> tuple[Launches, State]:
    """Convolutions read and write channels last."""
    is_channels_last = source.strides is None or source.strides[1] == 1
    if not is_channels_last:
        time += _kernel(2 * work.read)
    if x.rank == 4:
        return time, State(Place.EPILOGUE, _channels_last(node.output), Origin.CONVOLVED)
    return time, State(Place.EPILOGUE if x.rank > 3 else Place.MEMORY)


def _channels_last(image: Value) -> Strides:
    _, c, h, w = image.shape
    return (h * w * c, 1, w * c, c)


def _with_weights(node: Node, work: Work, time: Launches, x: Value, sizes: ExampleSizes) -> tuple[Launches, State]:
    """TensorRT itself batches the products that share their weights, and merges those that share their input."""
    has_bias = bool(node.input(2))
    if _is_chunk(node.input(2)):
        time += _kernel(2 * work.written)
    steps = len(node.inputs[1].uses)
    if _is_chunk(x) and not x.made_by("Split") and steps > 1:
        return time - _kernel(work.weights) * (1 - 1 / steps), STORED
    siblings = 1
    if node.op != "Einsum" and x is node.inputs[0] and len(x.uses) <= MOST_SIBLINGS:
        siblings = sum(reader.op in ("MatMul", "Gemm") and reader.inputs[1].const is not None for reader, _ in x.uses)
    if siblings <= 1:
        return time, State(epilogue(x, sizes), None, Origin.BIASED if has_bias else Origin.UNBIASED)
    time -= _kernel(work.read) * (1 - 1 / siblings)
    if has_bias:
        return time + _kernel(2 * work.written), State(Place.GENERATED, None, Origin.BIASED_SIBLING)
    return time, State(Place.MEMORY, None, Origin.SIBLING)


def epilogue(x: Value, sizes: ExampleSizes) -> Place:
    """What can follow a product of these rows with weights in its kernel."""
    batch = [sizes.dim(dim) for dim in x.shape[:-2]]
    if len(batch) > 2 or (len(batch) == 2 and (batch[0] > 1 or 1 in x.shape[1:])):
        return Place.MEMORY
    return Place.FLATTENED if max(batch, default=1) > 1 else Place.EPILOGUE


def _is_plain_epilogue(node: Node) -> bool:
    is_bias = node.op == "Add" and any(value.const for value in node.inputs)
    return is_bias or node.op in ("Relu", "Gelu") or node.attrs.get("function") in ("gelu", "gelu_tanh")


def _has_one_batch_stride(x: Value, strides: Strides) -> bool:
    return reshaped(x.shape[:-2], strides[:-2], (product(x.shape[:-2]),)) is not None


def _of_activations(
    node: Node, time: Launches, operands: list[tuple[Value, State]], sizes: ExampleSizes
) -> tuple[Launches, State]:
    has_biased_sibling = any(state.origin is Origin.BIASED_SIBLING for _, state in operands)
    is_static = all(isinstance(dim, int) for dim in node.output.shape)
    for value, state in operands:
        if state.place is not Place.MEMORY or state.strides is None or value.rank < 3:
            continue
        copy = _kernel(2 * sizes.bytes(value))
        is_unbiased = state.origin is Origin.UNBIASED or (state.origin is Origin.SIBLING and not has_biased_sibling)
        if not is_unbiased:
            time += copy if is_static else copy + copy.ns / 10
        elif not is_static:  # free at one size, but over a range small kernels work out its strides
            time += copy + copy.ns / 20
        elif not _has_one_batch_stride(value, state.strides):  # one copy reorders the input of all three projections
            time += copy * (1 / 3)
    if operands[0][1].place is Place.PROBABILITIES:
        time -= _kernel(2 * sizes.bytes(operands[0][0]))
        if sizes.dim(node.output.shape[-1]) % HEAD_MULTIPLE and node.output.rank > 2:
            time += _kernel(2 * sizes.bytes(node.output)) * 2  # to pad the values, and to cut the result
        return time, State(Place.ATTENDED)
    if is_attention_product(node) and sizes.dim(node.inputs[0].shape[-1]) % HEAD_MULTIPLE and node.output.rank > 2:
        time += _copies(node.inputs, sizes)  # to pad the queries and the keys
    return time, State(Place.SCORES, None, Origin.BIASED_SIBLING if has_biased_sibling else Origin.ANY)
