"""A partition, for the terminal."""

from __future__ import annotations

from typing import TYPE_CHECKING

from onnxopt.report.build import render_span
from onnxopt.report.text import plain, plural, table

if TYPE_CHECKING:
    from onnxopt.workflows.partition import PartitionResult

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
            spans = (f"{name} {render_span(span)}" for name, span in piece.shapes.items())
            lines.append(plain(f"{piece.engine.name} accepts {', '.join(spans)}"))
    if result.verified:
        error = max((difference.max_abs for difference in result.verification.outputs), default=0)
        feeds = plural(len(result.verification.sizes), "feed")
        lines.append(f"Verified the chain in ONNX Runtime: largest error {error:.2g} on {feeds}.")
    else:
        lines.append(plain(f"The chain is not verified: {result.verification.reason}"))
    return "\n".join([*lines, plain(f"Saved {result.manifest}.")])
