"""Types from ONNX's own declarations and shape functions."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import onnx
from onnx import TypeProto, defs, helper, shape_inference

from onnxopt.graph import Node, Type
from onnxopt.graph.writer import node_proto
from onnxopt.ops.parameters import MAX_ELEMENTS
from onnxopt.symbolic import Dim, unknown

_PROBE = 5040  # a size that most block sizes and head counts divide


def _strip_shapes(proto: TypeProto) -> None:
    match proto.WhichOneof("value"):
        case "tensor_type":
            proto.tensor_type.ClearField("shape")
        case "sequence_type" | "optional_type" as kind:
            _strip_shapes(getattr(proto, kind).elem_type)
        case "map_type":
            _strip_shapes(proto.map_type.value_type)


def from_type_proto(proto: TypeProto, dim_for: Callable[[int, str], Dim]) -> Type:
    """`dim_for(axis, dim_param)` stands in for each size that is not a number. Containers keep no shapes."""
    if not proto.HasField("tensor_type"):
        bare = TypeProto()
        bare.CopyFrom(proto)
        _strip_shapes(bare)
        return Type(container=bare.SerializeToString(deterministic=True))
    tensor = proto.tensor_type
    if not tensor.HasField("shape"):
        return Type(tensor.elem_type)
    shape = tuple(
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim_for(axis, dim.dim_param)
        for axis, dim in enumerate(tensor.shape.dim)
    )
    return Type(tensor.elem_type, shape)


def _to_type_proto(known: Type, stand_in: Callable[[Dim], int | str]) -> TypeProto:
    if known.container:
        return TypeProto.FromString(known.container)
    dims = [dim if isinstance(dim, int) else stand_in(dim) for dim in known.shape or ()]
    return helper.make_tensor_type_proto(known.dtype, None if known.shape is None else dims)


def _ask(
    node: Node, definition: defs.OpSchema, opsets: Mapping[str, int], stand_ins: Mapping[Dim, int | str]
) -> list[Type]:
    """The schema's answer, when each symbolic dimension is given as a name or a number."""
    inputs = [f"in{slot}" if value else "" for slot, value in enumerate(node.inputs)]
    outputs = [f"out{slot}" if value.name != "" else "" for slot, value in enumerate(node.outputs)]
    node_proto(node, inputs, outputs, proto := onnx.NodeProto())
    named = [(label, value) for label, value in zip(inputs, node.inputs, strict=True) if value]
    types = {label: _to_type_proto(value.type, stand_ins.__getitem__) for label, value in named}
    data = {label: v.const.to_proto() for label, v in named if v.const and v.const.size <= MAX_ELEMENTS}
    imports = [helper.make_opsetid(*entry) for entry in opsets.items()]
    try:
        inferred = shape_inference.infer_node_outputs(definition, proto, types, data, opset_imports=imports)
    except (shape_inference.InferenceError, onnx.checker.ValidationError, RuntimeError, ValueError, IndexError):
        return []
    dims = {label: dim for dim, label in stand_ins.items()}
    return [
        from_type_proto(inferred[label], lambda _, label: dims.get(label) or unknown()) if label in inferred else Type()
        for label in outputs
    ]


def _confirmed(answer: Type, probed: Type) -> Type:
    """Some schemas treat a named size as 0. So a size is kept only if the answer for numeric sizes agrees with it."""
    if answer.shape is None:
        return answer
    if probed.shape is None or len(probed.shape) != len(answer.shape):
        return Type(answer.dtype, tuple(unknown() if isinstance(dim, int) else dim for dim in answer.shape))
    pairs = zip(answer.shape, probed.shape, strict=True)
    return Type(answer.dtype, tuple(a if b == (a if isinstance(a, int) else _PROBE) else unknown() for a, b in pairs))


def outline(known: Type) -> Type:
    """The element type and rank alone."""
    return known._replace(shape=known.shape and tuple(unknown() for _ in known.shape))


def derive(node: Node, opsets: Mapping[str, int]) -> list[Type]:
    """The output types that the operator's schema infers; none where it has no schema or rejects the node."""
    domain, _, name = node.op.rpartition("::")
    if node.subgraphs or not defs.has(name, opsets.get(domain, 0), domain):
        return []
    definition = defs.get_schema(name, opsets[domain], domain)
    is_typed = all(value.dtype or value.type.container for value in node.inputs if value)
    if not is_typed or len(node.inputs) < definition.min_input:  # ONNX's shape functions trust their input
        return []
    dynamic = dict.fromkeys(d for value in node.inputs for d in value.type.shape or () if not isinstance(d, int))
    answers = _ask(node, definition, opsets, {dim: f"d{index}" for index, dim in enumerate(dynamic)})
    if any(value.dtype and value.type.shape is None for value in node.inputs):  # some then get even the rank wrong
        return [answer._replace(shape=None) for answer in answers]
    if any(value.type.container for value in node.inputs):
        return list(map(outline, answers))
    if not dynamic:
        return answers
    probed = _ask(node, definition, opsets, dict.fromkeys(dynamic, _PROBE)) or [Type()] * len(answers)
    return list(map(_confirmed, answers, probed))
