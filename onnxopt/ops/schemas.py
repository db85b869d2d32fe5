"""Types from ONNX's own declarations and shape functions."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import onnx
from onnx import TypeProto, defs, helper, shape_inference

from onnxopt.graph import Node, Type
from onnxopt.graph.writer import node_proto
from onnxopt.ops.parameters import MAX_ELEMENTS
from onnxopt.symbolic import Dim, unknown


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


def _to_type_proto(known: Type, labels: dict[Dim, str]) -> TypeProto:
    if known.container:
        return TypeProto.FromString(known.container)
    dims = [dim if isinstance(dim, int) else labels.setdefault(dim, f"d{len(labels)}") for dim in known.shape or ()]
    return helper.make_tensor_type_proto(known.dtype, None if known.shape is None else dims)


def _is_well_formed(node: Node, definition: defs.OpSchema) -> bool:
    """ONNX's shape functions trust their input, so they see only nodes whose inputs are all there and typed."""
    required = [formal.option == formal.option.Single for formal in definition.inputs]
    return all(node.input(slot) for slot, needed in enumerate(required) if needed) and all(
        value.dtype or value.type.container for value in node.inputs if value
    )


def derive(node: Node, opsets: Mapping[str, int]) -> list[Type]:
    """The output types that the operator's schema infers; none where it has no schema or rejects the node."""
    domain, _, name = node.op.rpartition("::")
    if node.subgraphs or not defs.has(name, opsets.get(domain, 0), domain):
        return []
    definition = defs.get_schema(name, opsets[domain], domain)
    if not _is_well_formed(node, definition):
        return []
    inputs = [f"in{slot}" if value else "" for slot, value in enumerate(node.inputs)]
    outputs = [f"out{slot}" if value.name != "" else "" for slot, value in enumerate(node.outputs)]
    proto, labels = onnx.NodeProto(), dict[Dim, str]()
    node_proto(node, inputs, outputs, proto)
    named = [(label, value) for label, value in zip(inputs, node.inputs, strict=True) if value]
    types = {label: _to_type_proto(value.type, labels) for label, value in named}
    data = {label: v.const.to_proto() for label, v in named if v.const and v.const.size <= MAX_ELEMENTS}
    imports = [helper.make_opsetid(*entry) for entry in opsets.items()]
    try:
        inferred = shape_inference.infer_node_outputs(definition, proto, types, data, opset_imports=imports)
    except (shape_inference.InferenceError, onnx.checker.ValidationError, RuntimeError, ValueError, IndexError):
        return []
    dims = {label: dim for dim, label in labels.items()}
    return [
        from_type_proto(inferred[label], lambda _, label: dims.get(label) or unknown()) if label in inferred else Type()
        for label in outputs
    ]
