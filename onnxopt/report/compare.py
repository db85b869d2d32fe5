"""The report of `compare`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from onnxopt.commands.compare.excerpt import FILES
from onnxopt.report import precision, verification
from onnxopt.report.blocks import Block, Item, Report, Section
from onnxopt.report.text import plural

if TYPE_CHECKING:
    from onnxopt.commands.compare.run import CompareResult
    from onnxopt.commands.compare.search import Divergence, Place


def report(result: CompareResult, verbose: bool = False) -> Report:
    title = f"{result.first} against {result.second}"
    if result.problem:
        return Report("compare", title, [], [f"The models differ. {result.problem}"])
    sections = [] if result.bounds else [Section("Errors per output", verification.errors(result.outputs))]
    sections.append(Section("Quality", precision.measures(result.measures)))
    misses = []
    if result.bounds:
        misses = [f"{each.output}: {miss}" for each in result.measures for miss in each.misses(result.bounds)]
    verdict = f"The models {'agree' if result.agrees else 'differ'} on {plural(result.feeds, 'sample')}."
    summary: list[Block] = [Item(verdict, misses), *verification.left_out({}, result.branches_not_run)]
    if result.parting:
        summary += _divergence(result, result.parting)
    return Report("compare", title, sections, summary)


def _divergence(result: CompareResult, divergence: Divergence) -> list[Block]:
    places = [f"{_place(divergence.first)} in {result.first}", f"{_place(divergence.second)} in {result.second}"]
    where = Item("They first diverge at", places)
    if not (excerpt := divergence.excerpt):
        return [where, "Use --save FOLDER to keep the smallest subgraphs that differ."]
    first, second, inputs = (excerpt.folder / name for name in FILES)
    sizes = f"{excerpt.first_nodes} and {plural(excerpt.second_nodes, 'node')}"
    saved = f"Saved subgraphs of {sizes}, in whose result {excerpt.difference.problem}. To see that again:"
    return [where, Item(saved, [f'onnxopt compare "{first}" "{second}" --inputs "{inputs}"'])]


def _place(place: Place) -> str:
    node = f"node {place.node!r}" if place.node else "node"
    return f"the {place.op} {node} that makes {place.value!r}"
