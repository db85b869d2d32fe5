"""A partition, for the terminal."""

from __future__ import annotations

from typing import TYPE_CHECKING

from onnxopt.report import verdict
from onnxopt.report.build import render_span
from onnxopt.report.groups import grouped
from onnxopt.report.text import plain, table

if TYPE_CHECKING:
    from onnxopt.commands.partition import PartitionResult

_NAMED = 10


def render(result: PartitionResult) -> str:
    rows = [
        (piece.model.name, result.tensorrt if piece.engine else "ONNX Runtime", piece.nodes, piece.kernels or "")
        for piece in result.pieces
    ]
    lines = [table(["Piece", "Runs in", "Nodes", "Kernels"], rows, "<<"), ""]
    lines += [plain(f"Outside: {b.node} ({b.op}). {b.problem.rstrip('.')}.") for b in result.blockers[:_NAMED]]
    if len(result.blockers) > _NAMED:
        lines.append(f"And {len(result.blockers) - _NAMED} more.")
    for piece in result.pieces:
        if piece.engine:
            spans = (f"{name} {render_span(span)}" for name, span in grouped(piece.shapes.items()))
            lines.append(plain(f"{piece.engine.name} accepts {', '.join(spans)}"))
    lines += verdict.lines(result.verification, "chain")
    return "\n".join([*lines, plain(f"Saved {result.manifest}.")])
