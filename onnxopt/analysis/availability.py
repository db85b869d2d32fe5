"""Whether the runtimes have a kernel for a node, given its operator, opset, element types and attributes.

A valid node may still not run: ONNX allows a Where on booleans, and ONNX Runtime has none. Every rewrite and mixed
precision ask here first. Each target answers for its own runtime from a table, and not by asking the installed
library, so that a model is optimized to the same bytes everywhere.

An answer is a set of *gaps*, each a sentence. A model may come with gaps, if it is meant for one runtime only, so what
counts is whether an edit opens a gap that the nodes it replaces did not have.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from onnx import TensorProto

from onnxopt.graph import Node, Value, schema

Runtime: TypeAlias = Callable[[Node, int], Iterator[str]]
"""Gives the gaps of a node at an opset."""

_SHORT_NAMES = {"float": "fp32", "double": "fp64", "float16": "fp16", "bfloat16": "bf16"}


def gaps(node: Node, opset: int, runtimes: Sequence[Runtime]) -> set[str]:
    """Why the node is not valid at this opset, or would not run on all these runtimes. Empty if it would."""
    return {gap for runtime in (_standard, *runtimes) for gap in runtime(node, opset)}


def _standard(node: Node, opset: int) -> Iterator[str]:
    if node.op.startswith("onnxopt::"):  # a composite, which is decomposed at the end
        return
    formals = _formal_types(node.op, opset)
    for values, allowed in zip((node.inputs, node.outputs), formals, strict=True):
        for slot, value in enumerate(values):
            last = len(allowed) - 1  # which may be variadic
            if value.dtype and (not allowed or type_name(value.dtype) not in allowed[min(slot, last)]):
                yield f"{node.op} has no {type_name(value.dtype)} form at opset {opset}"


def tensors_of(node: Node) -> list[Value]:
    return [value for value in (*node.inputs, *node.outputs) if value.dtype]


@functools.cache
def type_name(dtype: int) -> str:
    name = TensorProto.DataType.Name(dtype).lower()
    return _SHORT_NAMES.get(name, name)


@functools.cache
def _formal_types(op: str, opset: int) -> tuple[list[set[str]], list[set[str]]]:
    """The types that ONNX allows for each input, and for each output. None at all if the opset lacks the operator."""
    if (definition := schema(op, opset)) is None:
        return [], []

    def names(types: set[str]) -> set[str]:
        bare = (name.removeprefix("tensor(").removesuffix(")") for name in types)
        return {_SHORT_NAMES.get(name, name) for name in bare}

    return [names(formal.types) for formal in definition.inputs], [names(formal.types) for formal in definition.outputs]
