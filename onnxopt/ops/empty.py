"""The sizes at which an operator fails if they are 0. Most operators take any empty tensor, and these do not."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TypeAlias

from onnxopt.graph import Node, NotConstant, UnknownRank
from onnxopt.ops.parameters import axis_of, elements, listed, normalized
from onnxopt.ops.windows import conv_geometry
from onnxopt.symbolic import Shape, less_equal

_Table: TypeAlias = Mapping[str, Callable[[Node], Shape]]


def _convolution(node: Node) -> Shape:
    """Each spatial axis needs one window. With SAME padding it has one unless the input has no pixel."""
    is_same = conv_geometry(node).pads is None
    return (node.inputs[0] if is_same else node.output).shape[2:]


def _image(node: Node) -> Shape:
    return node.inputs[0].shape[1:]


def _pool(node: Node) -> Shape:
    """Only in an empty batch may the images be empty."""
    return _image(node) if less_equal(1, node.inputs[0].shape[0]) else ()


def _operands(node: Node) -> Shape:
    """ONNX Runtime aborts if an Einsum has to transpose an empty operand, which depends on the order of all axes."""
    return tuple(dim for value in node.inputs for dim in value.type.shape or ()) if len(node.inputs) > 1 else ()


def _batch(node: Node) -> Shape:
    """ONNX Runtime aborts the process on an empty one."""
    return (node.inputs[0].shape[0 if node.attrs.get("layout") else 1],)


def _normalization(node: Node) -> Shape:
    return node.inputs[0].shape[axis_of(node, -1) :]


def _indexed(node: Node) -> Shape:
    """No index is valid on an empty axis, so a model that reads its first token has one."""
    indices = node.inputs[1].const
    return (node.inputs[0].shape[axis_of(node)],) if indices and indices.size else ()


def _squeezed(node: Node) -> Shape:
    x = node.inputs[0]
    return tuple(x.shape[axis] for axis in normalized(listed(node, "axes", 1) or (), x.rank))


def _beside_inferred(node: Node) -> Shape:
    """A Reshape cannot infer a -1 if another size is 0."""
    target = elements(node.inputs[1])
    if -1 not in target:
        return ()
    return tuple(dim for dim, entry in zip(node.output.shape, target, strict=True) if entry not in (-1, None))


_NEEDS: _Table = {
    **dict.fromkeys(("Conv", "ConvInteger", "QLinearConv"), _convolution),
    **dict.fromkeys(("AveragePool", "MaxPool", "GlobalAveragePool", "GlobalMaxPool"), _pool),
    **dict.fromkeys(("LayerNormalization", "RMSNormalization"), _normalization),
    "Gather": _indexed,
    "Reshape": _beside_inferred,
    "Squeeze": _squeezed,
}
_RISKS: _Table = {
    **_NEEDS,
    **dict.fromkeys(("GlobalAveragePool", "GlobalMaxPool"), _image),
    **dict.fromkeys(("GRU", "LSTM"), _batch),
    "Einsum": _operands,
}


def _look_up(table: _Table, node: Node) -> Shape:
    if node.op not in table:
        return ()
    try:
        return table[node.op](node)
    except (NotConstant, UnknownRank, IndexError, ValueError):  # the last two for a node that is not valid
        return ()


def needed_sizes(node: Node) -> Shape:
    """The sizes that are at least 1 whenever the node runs without failing, as far as its types tell."""
    return _look_up(_NEEDS, node)


def risky_sizes(node: Node) -> Shape:
    """The sizes at which the node may fail if they are 0. Unlike `needed_sizes`, these prove nothing about a run."""
    return _look_up(_RISKS, node)
