"""What `doctor` found, for a terminal."""

from __future__ import annotations

from onnxopt.commands.doctor import DoctorResult
from onnxopt.report.text import plain, table


def render(result: DoctorResult) -> str:
    parts = [
        table([title, "State", "Detail"], [(each.name, each.status, each.detail) for each in findings], "<<<")
        for title, findings in (("Component", result.components), ("Backend", result.backends))
    ]
    repairs: dict[str, list[str]] = {}
    for finding in (*result.components, *result.backends):
        if finding.remedy:
            repairs.setdefault(finding.remedy, []).append(finding.name)
    parts += [f"For {', '.join(names)}:\n    {plain(remedy)}" for remedy, names in repairs.items()]
    return "\n\n".join(parts)
