"""A model's declared interface as text. Goldens store this text, so its spelling must never change."""

from __future__ import annotations

import onnx
from onnx import TensorProto

from onnxopt.graph import Model

_NAMES = {number: name.lower() for name, number in TensorProto.DataType.items()}


def declared_inputs(model: Model) -> dict[str, str]:
    return {
        value.name or "": (_spell(value.info.type) if value.info else "?")
        + (" with a default" if value.default else "")
        for value in model.graph.inputs
    }


def declared_outputs(model: Model) -> dict[str, str]:
    return {info.name: _spell(info.type) for info in model.graph.output_infos}


def dtype_name(dtype: int) -> str:
    return _NAMES.get(dtype, "undefined")


def _spell(kind: onnx.TypeProto) -> str:
    match kind.WhichOneof("value"):
        case "tensor_type" | "sparse_tensor_type" as field:
            tensor = getattr(kind, field)
            dims = (
                str(dim.dim_value) if dim.HasField("dim_value") else dim.dim_param or "?" for dim in tensor.shape.dim
            )
            shape = ", ".join(map(str, dims)) if tensor.HasField("shape") else "..."
            return f"{'' if field == 'tensor_type' else 'sparse '}{dtype_name(tensor.elem_type)}[{shape}]"
        case "sequence_type" | "optional_type" as field:
            return f"{field.removesuffix('_type')}({_spell(getattr(kind, field).elem_type)})"
        case "map_type":
            return f"map({dtype_name(kind.map_type.key_type)}, {_spell(kind.map_type.value_type)})"
    return "?"
