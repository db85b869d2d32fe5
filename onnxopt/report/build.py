"""An engine's kernels, or a model's blockers, for the terminal."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from typing import TYPE_CHECKING

from onnxopt.report import precision
from onnxopt.report.groups import grouped
from onnxopt.report.text import byte_size, plain, plural, table

if TYPE_CHECKING:
    from onnxopt.targets.tensorrt.bisection import FailingSubgraph
    from onnxopt.targets.tensorrt.build import BuildResult
    from onnxopt.targets.tensorrt.limits import Blocker
    from onnxopt.targets.tensorrt.runtime.kernels import Kernel
    from onnxopt.targets.tensorrt.runtime.options import Span

_LARGEST = 10
_NAMED = 3


def _some(names: Sequence[str], limit: int | None) -> str:
    shown = names[:limit]
    return ", ".join(shown) + (f" and {len(names) - len(shown)} more" if len(names) > len(shown) else "")


def render_blockers(blockers: Sequence[Blocker], everything: bool = False) -> str:
    """Each problem once, with its nodes and its remedy."""
    groups: dict[tuple[str, str, str], list[str]] = {}
    for blocker in blockers:
        groups.setdefault((blocker.op, blocker.problem, blocker.remedy), []).append(blocker.node)
    lines = []
    for (op, problem, remedy), nodes in groups.items():
        lines += [
            f"{len(nodes)} × {op}: {problem.rstrip('.')}.",
            f"    At {_some(nodes, None if everything else _NAMED)}",
        ]
        lines.append(f"    {remedy}")
    return "\n".join(map(plain, lines))


def render_span(span: Span) -> str:
    ends = ("x".join(map(str, shape)) or "scalar" for shape in (span[1:2] if span.min == span.max else span))
    return " : ".join(ends)


def _kernel_row(index: int, kernel: Kernel, unfused: set[str], everything: bool) -> list[object]:
    role = "attention" if kernel.attention else "copy" if kernel.copy else ""
    if unfused.intersection(kernel.nodes):
        role = "unfused attention"
    size = "?" if kernel.activation_bytes is None else byte_size(kernel.activation_bytes)
    return [index, kernel.kind, role, size, _some(kernel.nodes, None if everything else _NAMED) or kernel.name]


def _kernels(result: BuildResult, everything: bool) -> list[str]:
    shown = list(enumerate(result.layers))
    if not everything:
        shown = sorted(sorted(shown, key=lambda item: -(item[1].activation_bytes or 0))[:_LARGEST], key=lambda i: i[0])
    rows = [_kernel_row(index, kernel, set(result.unfused_attention), everything) for index, kernel in shown]
    lines = [table(["#", "Kind", "Role", "Activations", "ONNX nodes"], rows, "><<><")]
    if len(shown) < len(result.layers):
        lines.append(f"These {len(shown)} move the most data. -v lists all.")
    traffic = "" if result.activation_bytes is None else f", {byte_size(result.activation_bytes)} of activations"
    total = f"\n{plural(len(result.layers), 'kernel')}, {result.copies} of them pure copies{traffic}."
    if result.fused_attention or result.unfused_attention:
        total += f" Attention: {result.fused_attention} fused, {len(result.unfused_attention)} not."
    lines.append(total)
    if result.unfused_attention and not result.fused_attention and not result.precision:
        lines.append("Attention fuses only in 16 bits: try --precision fp16.")
    if result.branches:
        lines.append("A loop or branch is listed once, however often it runs.")
    return lines


def _failing(failing: FailingSubgraph, everything: bool) -> list[str]:
    nodes = [f"{node} ({op})" for node, op in zip(failing.nodes, failing.ops, strict=True)]
    which = "The smallest subgraph that fails so" if failing.minimal else "The smallest failing subgraph found in time"
    lines = [
        f"\n{which} has {plural(len(nodes), 'node')}:",
        plain(f"    {_some(nodes, None if everything else _LARGEST)}"),
    ]
    if not failing.saved:
        return [*lines, "--save FOLDER keeps it as a model."]
    words = ["onnxopt", "build", str(failing.saved)]
    for name, span in failing.shapes.items():
        for flag, shape in zip(("--min-shape", "--opt-shape", "--max-shape"), span, strict=True):
            if shape and (span.min != span.max or flag == "--opt-shape"):
                words += [flag, f"{name}:{'x'.join(map(str, shape))}"]
    return [*lines, "It is saved. To see it fail:", plain(f"    {shlex.join(words)}")]


def render(result: BuildResult, everything: bool = False) -> str:
    lines = [precision.render(result.precision)] if result.precision else []
    if not result.built:
        lines.append(plain(f"{result.model} does not build in {result.tensorrt}. {result.error}"))
        if result.blockers:
            lines += [f"\n{plural(len(result.blockers), 'blocker')}:", render_blockers(result.blockers, everything)]
        if result.failing:
            lines += _failing(result.failing, everything)
        if result.repairable:
            lines.append("\nIt builds after 'onnxopt optimize --target tensorrt'.")
        return "\n".join(lines)
    if result.layers:
        lines += _kernels(result, everything)
    for index, shapes in enumerate(result.profiles):
        profile = f" in profile {index}" if len(result.profiles) > 1 else ""
        lines += [plain(f"Input {name}{profile}: {render_span(span)}") for name, span in grouped(shapes.items())]
    how = "from the cache" if result.cached else f"in {result.seconds:.1f} s"
    what = f"{result.engine or 'the engine'} ({byte_size(result.engine_bytes or 0)})"
    gpus = "SM80, 86, 89, and 120 onward" if result.portable else f"SM{result.compute_capability}"
    lines.append(plain(f"Built {what} {how}, with {result.tensorrt} for {gpus}."))
    if result.portable:
        lines.append(f"The kernels are those of SM{result.compute_capability}.")
    return "\n".join(lines)
