"""The report of `doctor`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from onnxopt.report.blocks import Item, Report, Section, Table

if TYPE_CHECKING:
    from onnxopt.commands.doctor import DoctorResult


def report(result: DoctorResult, verbose: bool = False) -> Report:
    sections = []
    for noun, findings in (("Component", result.components), ("Backend", result.backends)):
        rows = [(finding.name, finding.status, finding.detail) for finding in findings]
        sections.append(Section(f"{noun}s", [Table([noun, "State", "Detail"], rows, "<<<")]))
    repairs: dict[str, list[str]] = {}
    for finding in (*result.components, *result.backends):
        if finding.remedy:
            repairs.setdefault(finding.remedy, []).append(finding.name)
    sections += [Section("", [Item(f"For {', '.join(names)}:", [remedy])]) for remedy, names in repairs.items()]
    return Report("doctor", "This machine", sections)
