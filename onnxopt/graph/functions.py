"""A model's local functions, and the expansion of a call into nodes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import TypeAlias

import onnx
from onnx import AttributeProto, defs

from onnxopt.graph.core import ABSENT, Graph, Model, Node, Value, opset_versions
from onnxopt.graph.external import DataFiles
from onnxopt.graph.reader import Reader, operator_name

MAX_CALL_DEPTH = 32
MAX_EXPANDED_NODES = 500_000
Key: TypeAlias = tuple[str, str]


def _key(node: onnx.NodeProto) -> Key:
    return operator_name(node.domain, node.op_type), node.overload


def _nested(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for attribute in node.attribute:
            for graph in (attribute.g, *attribute.graphs):
                yield from _nested(graph.node)


class Functions:
    """Knows which calls can be expanded: none if all of them together would exceed the limits."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._bodies = {(operator_name(f.domain, f.name), f.overload): f for f in model.shell.functions}
        self._sizes: dict[Key, float] = {}
        self._opsets = model.opsets
        for body in self._bodies.values():
            self._opsets = opset_versions(body.opset_import) | self._opsets
        calls = [_key(node.origin) for node in model.graph.walk() if node.origin] if self._bodies else []
        self.too_large = sum(self._size(key, 0) for key in calls if key in self._bodies) > MAX_EXPANDED_NODES
        self._expandable = {key for key, body in self._bodies.items() if not self.too_large and self._fits(key, body)}

    def _size(self, key: Key, depth: int) -> float:
        """The number of nodes that expanding a call makes, which is infinite for recursion."""
        if key not in self._sizes:
            self._sizes[key] = float("inf")
            if depth < MAX_CALL_DEPTH:
                inner = [_key(node) for node in _nested(self._bodies[key].node)]
                self._sizes[key] = len(inner) + sum(self._size(k, depth + 1) for k in inner if k in self._bodies)
        return self._sizes[key]

    def _fits(self, key: Key, body: onnx.FunctionProto) -> bool:
        """Whether each operator of the body means the same at the model's opsets."""
        if defs.has(key[0], self._opsets.get("", 0)):
            return False
        own = opset_versions(body.opset_import)
        for node in _nested(body.node):
            domain = "" if node.domain == "ai.onnx" else node.domain
            versions = {own.get(domain, 0), self._opsets.get(domain, 0)}
            if len(versions) > 1 and _key(node) not in self._bodies:
                if not all(defs.has(node.op_type, version, domain) for version in versions):
                    return False
                if len({defs.get_schema(node.op_type, version, domain).since_version for version in versions}) > 1:
                    return False
        return True

    def can_expand(self, node: Node) -> bool:
        # A graph given as an attribute reads the caller's names, which the body does not see.
        return bool(self._expandable and node.origin and not node.subgraphs and _key(node.origin) in self._expandable)

    def expand(self, call: Node, graph: Graph, inputs: Iterable[Value]) -> list[Value]:
        """Add the body of a call to a graph, reading these inputs, and return the values of its outputs."""
        assert call.origin is not None
        body = self._bodies[_key(call.origin)]
        given = {attribute.name: attribute for attribute in (*body.attribute_proto, *call.origin.attribute)}
        instance = onnx.GraphProto(node=body.node)
        for node in list(_nested(instance.node)):
            _bind(node, given)
        arguments = dict.fromkeys(body.input, ABSENT) | dict(zip(body.input, inputs, strict=False))
        folder = self._model.path.parent if self._model.path else None
        reader = Reader(graph.journal, DataFiles(folder), self._model.opset or self._opsets.get("", 0))
        scope = reader.nodes(graph, instance.node, {}, arguments)
        return [scope.get(name, ABSENT) for name in body.output]

    def prune(self) -> int:
        """Drop the functions that nothing calls any more, and import the domains that expanded bodies use."""
        shell = self._model.shell
        origins = [node.origin for node in self._model.graph.walk() if node.origin]
        for domain in dict.fromkeys("" if node.domain == "ai.onnx" else node.domain for node in origins):
            if domain not in self._model.opsets and domain in self._opsets:
                shell.opset_import.add(domain=domain, version=self._opsets[domain])
        pending, called = [_key(node) for node in origins], set()
        while pending:
            if (key := pending.pop()) in self._bodies and key not in called:
                called.add(key)
                pending += map(_key, _nested(self._bodies[key].node))
        unused = [
            i for i, f in enumerate(shell.functions) if (operator_name(f.domain, f.name), f.overload) not in called
        ]
        for index in reversed(unused):
            del shell.functions[index]
        return len(unused)


def _bind(node: onnx.NodeProto, given: Mapping[str, AttributeProto]) -> None:
    """Replace references to the function's attributes by their values, and drop those that have none."""
    for index in reversed(range(len(node.attribute))):
        attribute = node.attribute[index]
        if attribute.ref_attr_name in given:
            name = attribute.name
            attribute.CopyFrom(given[attribute.ref_attr_name])
            attribute.name = name
        elif attribute.ref_attr_name:
            del node.attribute[index]
