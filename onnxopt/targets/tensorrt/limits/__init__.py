"""Everything that stops TensorRT from building a model. Its own parser stops at the first, and misses some."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field

from onnx import TensorProto

from onnxopt.analysis.shapes import Shapes
from onnxopt.graph import Model, Node, Value, enclosing, label, outermost, schema
from onnxopt.targets.tensorrt.limits import contrib
from onnxopt.targets.tensorrt.limits.control_flow import (
    PADS_SCAN_OUTPUTS,
    if_problem,
    loop_problem,
    resizes_after_control_flow,
)
from onnxopt.targets.tensorrt.limits.limits import (
    CLASSIC_ONLY,
    DROPS_WRONG_AXIS,
    MAX_RANK,
    RECURRENT,
    RESTRICTIONS,
    RTX_RESTRICTIONS,
    TYPES,
    UNSUPPORTED,
)
from onnxopt.targets.tensorrt.limits.sizes import SizeSources

PARTITION = "Run it outside TensorRT with 'onnxopt partition'."
_PLUGIN = "Load a plugin for it with --plugin-lib, or run it outside TensorRT with 'onnxopt partition'."
_UNKNOWN = "It is not a standard operator"


@dataclass(frozen=True)
class Blocker:
    node: str
    """The node's name, or its first result's if it has none."""
    op: str
    problem: str
    remedy: str
    """Whether optimizing removes it is not known here. `commands.diagnosis` tries that."""
    site: Node | None = field(default=None, repr=False, compare=False)
    """The node of the main graph that it is, or is inside of."""

    def needs_plugin(self) -> bool:
        return self.problem == _UNKNOWN

    def is_silent(self) -> bool:
        """Whether TensorRT may build the node all the same, and compute something else."""
        return self.problem.endswith((DROPS_WRONG_AXIS, PADS_SCAN_OUTPUTS))


def type_name(dtype: int) -> str:
    return TensorProto.DataType.Name(dtype).lower()


def has_zero_point(node: Node) -> bool:
    """Whether a QuantizeLinear or DequantizeLinear has a zero point that is not known to be 0."""
    zero = node.input(2)
    return bool(zero) and not (zero.const and not zero.const.array().astype(float).any())


def _type_problem(value: Value) -> str | None:
    if value.type.container:
        return "TensorRT has no sequences, maps or optionals"
    if value.dtype and value.dtype not in TYPES:
        return f"TensorRT has no {type_name(value.dtype)} tensors"
    if len(value.type.shape or ()) > MAX_RANK:
        return f"TensorRT's tensors have {MAX_RANK} dimensions at most"
    return None


def _computes_in_uint8(node: Node) -> bool:
    """TensorRT has uint8 only for weights, and for inputs and outputs next to a Cast."""
    if node.op == "Cast":
        return node.output.dtype == TensorProto.UINT8 and node.output.consumers != [node.graph.sink]
    is_exempt = node.op in ("DequantizeLinear", "Equal", "Identity", "Shape", "Size")
    return not is_exempt and any(value.dtype == TensorProto.UINT8 and not value.const for value in node.inputs)


def _value_problem(node: Node) -> str | None:
    if _computes_in_uint8(node):
        return "TensorRT cannot compute in uint8"
    return next(filter(None, map(_type_problem, (*node.inputs, *node.outputs))), None)


class _Inspector:
    """Finds the first problem of each node in one model."""

    def __init__(self, model: Model, rtx: bool) -> None:
        self._model, self._rtx = model, rtx
        self._sizes = SizeSources(model.graph)
        self._functions = {f"{f.domain}::{f.name}" if f.domain else f.name for f in model.shell.functions}

    def problem(self, node: Node) -> str | None:
        if node.op == "Constant":
            return None
        if node.op in self._functions:
            return self._function_problem(node)
        is_in_branch = any(outer.op == "If" for outer in enclosing(node))
        return (
            self._operator_problem(node)
            or self._control_problem(node, is_in_branch)
            or _value_problem(node)
            or self._sizes.problem(node, is_in_branch)
        )

    def _function_problem(self, call: Node) -> str | None:
        body = self._shapes.body(call)
        problems = (
            (self._operator_problem(node) for node in body.walk() if node.op not in self._functions) if body else ()
        )
        return next(filter(None, problems), None)

    @functools.cached_property
    def _shapes(self) -> Shapes:
        return Shapes(self._model)

    def _operator_problem(self, node: Node) -> str | None:
        op = node.op
        if op in UNSUPPORTED:
            return f"TensorRT has no {op}"
        if self._rtx and op in CLASSIC_ONLY:
            return f"TensorRT-RTX has no {op}"
        if self._rtx and op in contrib.KNOWN:
            if problem := contrib.problem(node):
                return f"TensorRT-RTX's {op.rpartition('::')[2]} {problem}"
        elif schema(op, self._model.opset) is None and not op.startswith("trt::"):
            return _UNKNOWN
        if op.endswith(("QuantizeLinear", "DequantizeLinear")) and has_zero_point(node):
            return "TensorRT has no zero point but 0"
        for restriction in (*RESTRICTIONS, *(RTX_RESTRICTIONS if self._rtx else ())):
            if op in restriction.ops and restriction.applies(node):
                return f"TensorRT's {op} {restriction.problem}"
        return None

    def _control_problem(self, node: Node, is_in_branch: bool) -> str | None:
        if node.op in RECURRENT and is_in_branch:
            return "TensorRT cannot build a recurrent operator inside an If"
        if node.op == "Resize" and self._rtx and resizes_after_control_flow(node):
            return "With a range of sizes, TensorRT-RTX resizes only at rank 4 after a loop, a recurrence or an If"
        if node.op == "If":
            return if_problem(node, node.input(0) in self._sizes.host)
        return loop_problem(node) if node.op == "Loop" else None


def _deciding_flag(branch: Node) -> str | None:
    """The flag that would make an If's condition a constant, if one flag does."""
    inputs: dict[Value, None] = {}
    reads_shapes, seen, pending = False, set[Value](), [branch.input(0)]
    while pending:
        if (value := pending.pop()) in seen or value.const or not value:
            continue
        seen.add(value)
        if not value.producer:
            inputs[value] = None
        elif value.producer.op in ("Shape", "Size"):
            reads_shapes = True
        else:
            pending += value.producer.operands()
    main = outermost(branch).graph
    if not all(value in main.inputs and value.type.shape in ((), (1,)) for value in inputs):
        return None
    flags = [*(f"--set-input {value.name}=VALUE" for value in inputs), *(["--fix-shapes"] if reads_shapes else [])]
    return " ".join(flags) or None


def _remedy(node: Node, problem: str) -> str:
    if problem == _UNKNOWN:
        return _PLUGIN
    culprit = node if node.op == "If" else next((outer for outer in enclosing(node) if outer.op == "If"), None)
    is_about_the_if = node.op == "If" or "inside an If" in problem
    if culprit and is_about_the_if and (flags := _deciding_flag(culprit)):
        return f"Decide the If with 'onnxopt optimize {flags}', or run it outside TensorRT with 'onnxopt partition'."
    return PARTITION


def find_blockers(model: Model, *, rtx: bool = True) -> list[Blocker]:
    """The blockers of a model whose types have been inferred, for TensorRT-RTX or for classic TensorRT."""
    inspector, found = _Inspector(model, rtx), []
    for value in model.graph.inputs:
        if problem := _type_problem(value) or (None if value.type.shape is not None else "Its rank is not declared"):
            found.append(Blocker(value.name or "", "input", problem, "Export the model with another declaration."))
    for node in model.graph.walk():
        if problem := inspector.problem(node):
            found.append(Blocker(label(node), node.op, problem, _remedy(node, problem), outermost(node)))
    return found
