"""Views against copies: which shuffles, chunks and broadcasts a runtime with strides need not carry out.

Strides are kept here, apart from a value's type, which is only its logical shape.
"""

from __future__ import annotations

from onnxopt.graph import Model, Node, NotConstant, UnknownRank, Value
from onnxopt.layout import strides
from onnxopt.layout.strides import Strides
from onnxopt.ops import Family, operator, permutation, slice_ranges


def may_view(node: Node) -> bool:
    return operator(node).family is Family.SHUFFLE or node.op in ("Slice", "Split", "Expand")


def view_strides(node: Node, source: Strides | None) -> Strides | None:
    """The strides of the results as views of input 0, which is contiguous if `source` is None. None for a copy."""
    try:
        shape, result = node.inputs[0].shape, node.output.shape
        source = strides.contiguous(shape) if source is None else source
        match node.op:
            case "Transpose":
                return strides.transposed(source, permutation(node))
            case "Slice":
                return strides.sliced(source, {axis: cut.step for axis, cut in slice_ranges(node).items()})
            case "Split":
                return source
            case "Expand":
                return strides.expanded(shape, source, result)
        return strides.reshaped(shape, source, result)
    except (NotConstant, UnknownRank, IndexError):
        return None


def views(model: Model) -> dict[Node, bool]:
    """For each shuffle, Slice, Split and Expand of a typed model: True if it is a view, False if it needs a copy."""
    laid_out: dict[Value, Strides] = {}
    is_view = {}
    for node in filter(may_view, model.graph.walk()):
        result = view_strides(node, laid_out.get(node.inputs[0]))
        is_view[node] = result is not None
        if result is not None:
            laid_out |= dict.fromkeys(node.outputs, result)
    return is_view
