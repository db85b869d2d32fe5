"""Making and reading nodes without regard to the opset."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from onnx import TensorProto, defs, helper

from onnxopt.graph.core import ABSENT, Graph, Node, Value
from onnxopt.graph.tensor import Array, Tensor

_REDUCTIONS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare")

# Parameters that are attributes before some opset and inputs from it on, in the order of inputs 1, 2, ...
_PROMOTED: dict[str, tuple[int, tuple[str, ...]]] = {
    "Clip": (11, ("min", "max")),
    "CumProd": (0, ("axis",)),
    "CumSum": (0, ("axis",)),
    "Pad": (11, ("pads", "value", "axes")),
    "ReduceSum": (13, ("axes",)),
    "Slice": (10, ("starts", "ends", "axes", "steps")),
    "Split": (13, ("split",)),
    "Squeeze": (13, ("axes",)),
    "Tile": (0, ("repeats",)),
    "TopK": (10, ("k",)),
    "Unsqueeze": (13, ("axes",)),
    "Upsample": (9, ("scales",)),
    **{f"Reduce{name}": (18, ("axes",)) for name in _REDUCTIONS},
}
_LIKE_THE_DATA = {"min", "max", "value"}  # the other parameters are integers, but for scales


class NotConstant(Exception):
    """A parameter is only known at run time. The rewrite engine takes this as a refusal."""


def numpy_dtype(dtype: int) -> np.dtype[Any]:
    """NumPy's type for a new constant. A value's element type can be unknown, as after a custom operator."""
    if dtype == TensorProto.UNDEFINED:
        raise NotConstant("an element type is not known")
    return helper.tensor_dtype_to_np_dtype(dtype)


def parameter(node: Node, name: str, default: Any = None) -> Any:
    """A number or tuple that the node has as an attribute or as a constant input, whichever its opset wants."""
    if name in node.attrs:
        return node.attrs[name]
    names = _PROMOTED.get(node.op, (0, ()))[1]
    if name not in names or not (value := node.input(1 + names.index(name))):
        return default
    if not value.const:
        raise NotConstant(f"{node.op} gets its {name} at run time")
    elements = value.const.array().reshape(-1).tolist()
    return elements[0] if name in (*_LIKE_THE_DATA, "axis", "k") and elements else tuple(elements)


@functools.cache
def schema(op: str, opset: int) -> defs.OpSchema | None:
    """The definition of a standard operator at an opset, if it has one there."""
    try:
        return None if "::" in op else defs.get_schema(op, opset)
    except (defs.SchemaError, TypeError):
        return None


class Builder:
    """Adds nodes to a graph, in the form that the model's opset needs."""

    def __init__(self, graph: Graph, opset: int) -> None:
        self.graph, self.opset = graph, opset
        self._small: dict[tuple[np.dtype[Any], tuple[int, ...], bytes], Value] = {}

    def added(self, node: Node) -> None:
        """Called for each new node."""

    def has(self, op: str) -> bool:
        return schema(op, self.opset) is not None

    def constant(self, content: Tensor | Array) -> Value:
        if isinstance(content, Tensor):
            return Value(const=content)
        if content.size > 64 or content.dtype == object:
            return self.constant(Tensor.of(content))
        key = (content.dtype, content.shape, content.tobytes())
        if key not in self._small:
            self._small[key] = self.constant(Tensor.of(content))
        return self._small[key]

    def ints(self, numbers: int | Iterable[int]) -> Value:
        return self.constant(np.array(numbers if isinstance(numbers, int) else list(numbers), np.int64))

    def scalar(self, number: float, dtype: int) -> Value:
        return self.constant(np.array(number, numpy_dtype(dtype)))

    def node(self, op: str, inputs: Sequence[Value], outputs: int, attrs: Mapping[str, Any]) -> Node:
        """Add a node. Parameters such as `axes` go in `attrs` at every opset, and None leaves one out.

        A parameter may also be a Value, at the opsets that have it as an input.
        """
        attrs = {key: tuple(v) if isinstance(v, list | range) else v for key, v in attrs.items() if v is not None}
        inputs = list(inputs)
        since, names = _PROMOTED.get(op, (0, ()))
        if self.opset < since:
            if any(step != 1 for step in attrs.pop("steps", ())):
                raise NotConstant(f"Slice has no steps at opset {self.opset}")
            attrs |= {name: float(attrs[name]) for name in _LIKE_THE_DATA & attrs.keys() & {*names}}
        else:
            for slot, name in enumerate(names, 1):
                if name in attrs:
                    inputs += [ABSENT] * (slot + 1 - len(inputs))
                    inputs[slot] = self._as_input(name, attrs.pop(name), inputs[0])
        if op == "Split":
            attrs.pop("num_outputs", None)
            if self.opset >= 18 and not any(inputs[1:]):
                attrs["num_outputs"] = outputs
        while inputs and not inputs[-1]:
            inputs.pop()
        node = self.graph.add(Node(self.graph, op, inputs, [Value() for _ in range(outputs)], attrs))
        self.added(node)
        return node

    def _as_input(self, name: str, content: Any, data: Value) -> Value:
        if isinstance(content, Value):
            return content
        if name in _LIKE_THE_DATA:
            return self.scalar(content, data.dtype)
        if name == "scales":
            return self.constant(np.array(content, np.float32))
        return self.ints([content] if name == "k" else content)

    def op(self, op: str, /, *inputs: Value, **attrs: Any) -> Value:
        """Add a node with one result."""
        return self.node(op, inputs, 1, attrs).output

    def like(self, node: Node, /, *inputs: Value, **changes: Any) -> Node:
        """Add a copy of a node, with its leading inputs and some parameters replaced."""
        copy = self.node(node.op, [*inputs, *node.inputs[len(inputs) :]], len(node.outputs), {**node.attrs, **changes})
        copy.name = node.name
        for old, new in zip(node.outputs, copy.outputs, strict=True):
            if old.name == "":
                new.name = ""
        return copy
