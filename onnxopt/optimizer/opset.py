"""Conversion to another opset, by ONNX's own converter."""

from __future__ import annotations

import dataclasses

import onnx
import onnx.inliner
import onnx.version_converter
from onnx import helper

from onnxopt import graph
from onnxopt.errors import InputError
from onnxopt.graph.tensor import SMALL_BYTES
from onnxopt.graph.writer import embed, to_skeleton

OLDEST = 7
_WEIGHTS_NEED_NOT_BE_INPUTS = 4  # an IR version


def convert(model: graph.Model, opset: int) -> graph.Model:
    """The model at that opset. The converter sees large weights as inputs, so they stay on disk."""
    if not OLDEST <= opset <= onnx.defs.onnx_opset_version():
        raise InputError(
            f"There is no opset {opset} here. Choose one from {OLDEST} to {onnx.defs.onnx_opset_version()}."
        )
    if opset == model.opset or not model.opset:
        return model
    needed = helper.find_min_ir_version_for([helper.make_opsetid("", opset)], ignore_unknown=True)
    model.shell.ir_version = max(model.shell.ir_version, needed, _WEIGHTS_NEED_NOT_BE_INPUTS)
    proto, weights = to_skeleton(model)
    inputs = {info.name for info in proto.graph.input}
    held = {name: tensor for name, tensor in weights if tensor.nbytes > SMALL_BYTES and name not in inputs}
    embed([weight for weight in weights if weight[0] not in held], proto.graph)
    proto.graph.input.extend(helper.make_tensor_value_info(name, t.dtype, t.shape) for name, t in held.items())
    try:
        proto = onnx.inliner.inline_local_functions(proto) if proto.functions else proto
        converted = graph.from_proto(onnx.version_converter.convert_version(proto, opset))
    except Exception as error:  # the converter raises whatever its C++ does
        cause = " ".join(str(error).rpartition(" failed: ")[2].split())[:300]
        raise InputError(f"ONNX cannot convert the model to opset {opset} ({cause}). Choose another.") from error
    _restore(converted.graph, model.graph, held)
    del model.shell.functions[:], model.shell.opset_import[:]
    model.shell.opset_import.extend(converted.shell.opset_import)
    return dataclasses.replace(model, graph=converted.graph)


def _restore(new: graph.Graph, old: graph.Graph, held: dict[str, graph.Tensor]) -> None:
    """Bring back the weights, the declarations and the metadata, and drop the shapes that the converter guessed."""
    declarations = {value.name: value.info for value in old.inputs}
    for value in new.inputs:
        value.const, value.info = held.get(value.name or ""), declarations.get(value.name)
    new.inputs = [value for value in new.inputs if not value.const]
    new.output_infos, new.shell = old.output_infos, old.shell
    for node in new.nodes:
        for value in node.outputs:
            value.info = None
