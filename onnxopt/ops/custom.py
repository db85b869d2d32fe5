"""Shape functions that users give for their own operators."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from onnxopt.errors import InputError
from onnxopt.graph import Node, Tensor, Type
from onnxopt.graph.reader import operator_name
from onnxopt.ops.table import operator
from onnxopt.symbolic import Expr, unknown


class TensorType(NamedTuple):
    """What is known of a tensor before a run."""

    dtype: int
    """An `onnx.TensorProto` element type; 0 if it is unknown."""
    shape: Sequence[Any] | None
    """None if the rank is unknown. Dimensions support `+`, `-`, `*` and `//`; a result may have None for one."""


CustomFunction: TypeAlias = Callable[[list[TensorType], Mapping[str, Any]], Sequence[TensorType]]
_registered: dict[str, CustomFunction] = {}


def shape_function(op_type: str, *, domain: str = "") -> Callable[[CustomFunction], CustomFunction]:
    """Register `function(inputs, attributes) -> outputs` for a custom operator, for the rest of the process.

    Rewrites around the operator rely on the answer, so it must hold for every input size. The function is called
    only when every given input has a known rank.
    """
    op = operator_name(domain, op_type)

    def register(function: CustomFunction) -> CustomFunction:
        _registered[op] = function
        return function

    return register


def custom_types(node: Node) -> list[Type] | None:
    """The output types by the user's function, or None if there is none for this operator."""
    function = _registered.get(node.op.removeprefix("::"))
    if function is None or operator(node).pure:
        return None
    if any(value and value.type.shape is None for value in node.inputs):
        return []
    attributes = {key: value.array() if isinstance(value, Tensor) else value for key, value in node.attrs.items()}
    try:
        results = function([TensorType(value.dtype, value.type.shape) for value in node.inputs], attributes)
        return [Type(int(dtype), None if shape is None else tuple(map(_dim, shape))) for dtype, shape in results]
    except Exception as error:
        raise InputError(f"The shape function registered for {node.op} failed: {error!r}. Correct it.") from error


def _dim(given: Any) -> int | Expr:
    return unknown() if given is None else given if isinstance(given, Expr) else int(given)
