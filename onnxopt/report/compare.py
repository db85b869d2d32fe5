"""A comparison of two models, for the terminal."""

from __future__ import annotations

from onnxopt.commands.compare import CompareResult
from onnxopt.commands.compare.search import Parting, Place
from onnxopt.report import quantization
from onnxopt.report.groups import groups
from onnxopt.report.text import plain, plural, table
from onnxopt.report.verdict import left_out
from onnxopt.runtime.comparison import worst


def render(result: CompareResult) -> str:
    if result.problem:
        return plain(f"The models differ. {result.problem}")
    tables = [] if result.bounds else [_differences(result)]
    if result.measures:
        tables.append(quantization.measures(result.measures))
    lines = [f"The models {'agree' if result.agrees else 'differ'} on {plural(result.feeds, 'feed')}."]
    if bounds := result.bounds:
        lines += [f"  {each.output}: {miss}" for each in result.measures for miss in each.misses(bounds)]
    lines += left_out({}, result.branches_not_run)
    lines += _parting(result, result.parting) if result.parting else []
    return "\n\n".join([*tables, "\n".join(map(plain, lines))])


def _differences(result: CompareResult) -> str:
    alike = groups((d.output, d.problem, d) for d in result.outputs)
    summed = [(name, worst(differences)) for name, differences in alike]
    rows = [
        (name, f"{d.max_abs:.3g}", f"{d.max_rel:.3g}", f"{d.cosine:.6f}", d.problem or "agrees") for name, d in summed
    ]
    return table(["Output", "Max error", "Relative", "Cosine", "Verdict"], rows, "<>>><")


def _parting(result: CompareResult, parting: Parting) -> list[str]:
    lines = ["They first part at"]
    lines += [f"  {_place(parting.first)} in {result.first}", f"  {_place(parting.second)} in {result.second}"]
    if not (excerpt := parting.excerpt):
        return [*lines, "Use --save FOLDER to keep the smallest subgraphs that differ."]
    first, second, inputs = (excerpt.folder / name for name in ("first.onnx", "second.onnx", "inputs.npz"))
    sizes = f"{excerpt.first_nodes} and {plural(excerpt.second_nodes, 'node')}"
    return [
        *lines,
        f"Saved subgraphs of {sizes}, in whose result {excerpt.difference.problem}. To see that again:",
        f'  onnxopt compare "{first}" "{second}" --inputs "{inputs}"',
    ]


def _place(place: Place) -> str:
    return f"the {place.op} node {f'{place.node!r} ' if place.node else ''}that makes {place.value!r}"
