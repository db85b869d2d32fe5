"""From a call of a defined operator to standard nodes of the model's opset.

A definition is evaluated on demand, from the results that are wanted. So it states every variant side by side, and
only the one that a call selects is ever built:

    biased = Add(x, bias)
    has_bias = def.Given(bias)
    y = def.Choose(has_bias, biased, x)

The builder types each node as it is made, and what follows from constants and fixed sizes is folded at once. That is
what decides a choice. Attributes and values share one scope: an attribute can be an operand, and `@name` can refer to
a value that has been folded.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from onnx import AttributeProto, FunctionProto, NodeProto

from onnxopt.graph import ABSENT, Builder, Journal, Node, Value, attributes
from onnxopt.graph.reader import operator_name
from onnxopt.ops.definitions.emitter import Emitter, NotCovered, Repacked
from onnxopt.ops.definitions.library import HELPER, library
from onnxopt.ops.definitions.primitives import PRIMITIVES, is_true

__all__ = ["NotCovered", "Repacked", "instantiate"]

OLDEST_OPSET = 11
VARIADIC = "variadic"
"""A function's last input, if so named, takes all remaining arguments. It can only be passed on to another function."""
_Thunk: TypeAlias = Callable[[], Value]
_SINGLE_KINDS = (AttributeProto.INT, AttributeProto.FLOAT, AttributeProto.STRING)


def instantiate(call: Node, inputs: Sequence[Value], builder: Builder, repacked: Repacked | None = None) -> list[Value]:
    """Build a call's definition on these inputs, with a builder that types its nodes. Gives a value for each output.

    That is ABSENT for an output that is left out, or that nothing reads and the definition lacks.
    Raises NotCovered, or one of the other refusals that rules may raise.
    """
    if builder.opset < OLDEST_OPSET:
        raise NotCovered(f"definitions need opset {OLDEST_OPSET}")
    journal = builder.graph.journal
    mark = journal.mark()
    emitter = Emitter(call, builder, Repacked() if repacked is None else repacked)
    frame = _Frame(library()[call.op], [_ready(value) for value in inputs], call.attrs, emitter)
    results = [ABSENT if value.name == "" else frame.result(slot) for slot, value in enumerate(call.outputs)]
    for slot, (value, result) in enumerate(zip(call.outputs, results, strict=True)):
        if value.uses and not result:
            raise NotCovered(f"the definition has no output {slot}")
    for node in reversed([node for node, slot, _ in journal.edits[mark:] if slot == Journal.ADDED]):
        if node.alive and not any(value.uses or value in results for value in node.outputs):
            node.graph.remove(node)
    return results


def _ready(value: Value) -> _Thunk:
    return lambda: value


@functools.cache
def _statements(op: str) -> dict[str, tuple[NodeProto, int]]:
    """For each name in a function, the statement that defines it, and which of its results it is."""
    return {name: (node, slot) for node in library()[op].node for slot, name in enumerate(node.output)}


class _Frame:
    """One activation of a function."""

    def __init__(
        self, function: FunctionProto, arguments: Sequence[_Thunk], attrs: Mapping[str, Any], emitter: Emitter
    ) -> None:
        self._function, self._emitter = function, emitter
        self._statements = _statements(operator_name(function.domain, function.name))
        self._arguments = dict.fromkeys(function.input, _ready(ABSENT))
        self._arguments |= zip(function.input, arguments, strict=False)
        self._attrs: dict[str, Any] = dict.fromkeys(function.attribute)
        self._attrs |= {default.name: attributes.decode(default) for default in function.attribute_proto}
        self._results: dict[str, Callable[[int], Value]] = {}
        self._variadic = arguments[len(function.input) - 1 :] if VARIADIC in function.input else ()
        for slot in range(len(function.input), len(arguments)):
            if not self._variadic and arguments[slot]():
                raise NotCovered(f"the definition has no input {slot}")
        for name, content in attrs.items():
            if name not in self._attrs:
                raise NotCovered(f"the definition has no attribute {name}")
            self._attrs[name] = content
        for node in function.node:
            if node.op_type == "Require":
                self._value(node.output[0])

    def result(self, slot: int) -> Value:
        outputs = self._function.output
        return self._value(outputs[slot]) if slot < len(outputs) else ABSENT

    def _value(self, name: str) -> Value:
        if not name:
            return ABSENT
        if name in self._arguments:
            return self._arguments[name]()
        if name in self._attrs:
            return self._emitter.literal(self._attrs[name])
        node, slot = self._statements.get(name) or _statements(f"{HELPER}Constants")[name]
        if node.output[0] not in self._results:
            self._results[node.output[0]] = self._evaluate(node)
        return self._results[node.output[0]](slot)

    def _attribute(self, attribute: AttributeProto) -> Any:
        name = attribute.ref_attr_name
        if not name:
            return attributes.decode(attribute)
        if name in self._attrs:
            return self._attrs[name]
        if not (value := self._value(name)):
            return None
        if not value.const:
            raise NotCovered(f"{name} is only known at run time")
        items = np.ravel(value.const.array()).tolist()
        return items[0] if attribute.type in _SINGLE_KINDS else tuple(items)

    def _evaluate(self, node: NodeProto) -> Callable[[int], Value]:
        """A statement's results, by their position."""
        op = operator_name(node.domain, node.op_type)
        operands: list[_Thunk] = [functools.partial(self._value, name) for name in node.input]
        if VARIADIC in node.input:
            operands[-1:] = self._variadic
        attrs = {a.name: content for a in node.attribute if (content := self._attribute(a)) is not None}
        if op == f"{HELPER}Choose":
            condition, if_true, if_false = [*operands, _ready(ABSENT)][:3]
            chosen = if_true() if is_true(condition(), node.input[0]) else if_false()
            return lambda _: chosen
        if function := self._callee(op):
            return _Frame(function, operands, attrs, self._emitter).result
        values = [operand() for operand in operands]
        if op.startswith(HELPER):
            return [PRIMITIVES[node.op_type](self._emitter, *values, **attrs)].__getitem__
        return self._emitter.emit(op, values, len(node.output), attrs).__getitem__

    def _callee(self, op: str) -> FunctionProto | None:
        """The function that stands for an operator, unless the model's opset has the operator itself."""
        if op != "CastLike" and self._emitter.builder.has(op):  # a Cast serves every runtime better
            return None
        return library().get(op) or library().get(HELPER + op)
