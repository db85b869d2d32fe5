"""A model in a few numbers, and its declared interface as text."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

import onnx

from onnxopt.graph import Model
from onnxopt.ops.crossing import SHUFFLE_OPS

_DTYPE_NAMES = {number: name.lower() for name, number in onnx.TensorProto.DataType.items()}


@dataclass(frozen=True)
class Summary:
    """Subgraphs count too."""

    nodes: int
    shuffles: int
    weight_bytes: int
    operators: dict[str, int]
    """The number of nodes of each operator, most frequent first."""


def summarize(model: Model) -> Summary:
    operators: Counter[str] = Counter()
    weights, graphs = {}, [model.graph]
    for graph in graphs:
        operators.update(node.op for node in graph.nodes)
        for node in (*graph.nodes, graph.sink):
            weights.update({tensor: tensor.nbytes for v in node.inputs if (tensor := v.const or v.default)})
            graphs += node.subgraphs
    by_count = dict(sorted(operators.items(), key=lambda item: (-item[1], item[0])))
    return Summary(operators.total(), sum(operators[op] for op in SHUFFLE_OPS), sum(weights.values()), by_count)


def constant_bytes(model: Model) -> int:
    tensors = {value.const for node in model.graph.walk() for value in node.inputs}
    return sum(tensor.nbytes for tensor in tensors if tensor)


def declared_inputs(model: Model) -> dict[str, str]:
    declared = {}
    for value in model.graph.inputs:
        text = _type_text(value.info.type) if value.info else "?"
        declared[value.name or ""] = f"{text} with a default" if value.default else text
    return declared


def declared_outputs(model: Model) -> dict[str, str]:
    return {info.name: _type_text(info.type) for info in model.graph.output_infos}


def dtype_name(dtype: int) -> str:
    return _DTYPE_NAMES.get(dtype, "undefined")


def _type_text(kind: onnx.TypeProto) -> str:
    """Goldens store this text, so it must never change."""
    match kind.WhichOneof("value"):
        case "tensor_type" | "sparse_tensor_type" as field:
            tensor = getattr(kind, field)
            dims = [dim.dim_value if dim.HasField("dim_value") else dim.dim_param or "?" for dim in tensor.shape.dim]
            shape = ", ".join(map(str, dims)) if tensor.HasField("shape") else "..."
            return f"{'' if field == 'tensor_type' else 'sparse '}{dtype_name(tensor.elem_type)}[{shape}]"
        case "sequence_type" | "optional_type" as field:
            return f"{field.removesuffix('_type')}({_type_text(getattr(kind, field).elem_type)})"
        case "map_type":
            return f"map({dtype_name(kind.map_type.key_type)}, {_type_text(kind.map_type.value_type)})"
    return "?"
