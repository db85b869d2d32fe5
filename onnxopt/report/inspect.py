"""What `inspect` found, for a terminal."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Sequence

from onnxopt.commands.inspect import InspectResult, OperatorCost, Shuffle
from onnxopt.report.groups import grouped
from onnxopt.report.text import byte_size, plain, plural, table
from onnxopt.sizing import Accepted

_ROWS, _NAMES = 20, 2
_KINDS = {False: "a copy", True: "a view", None: "perhaps a copy"}


def render(result: InspectResult, everything: bool = False) -> str:
    """Long lists are cut short, unless `everything` is asked for."""
    shorten = functools.partial(_shorten, everything)

    def listing(headers: Sequence[str], rows: Sequence[Sequence[object]], align: str) -> list[str]:
        lines = table(headers, rows, align).split("\n") if rows else []
        return lines[:2] + shorten(lines[2:], _ROWS)

    def findings(cases: Sequence[tuple[str, str, str]]) -> list[str]:
        """Each case is what it is, what there is to say of it, and a node. Nodes that are alike share an entry."""
        nodes: dict[tuple[str, str], list[str]] = {}
        for what, remark, node in cases:
            nodes.setdefault((plain(what), plain(remark)), []).append(plain(node))
        entries = [
            f"{len(names):,} × {what}\n    {remark}\n    at {', '.join(shorten(names, _NAMES))}"
            for (what, remark), names in nodes.items()
        ]
        return shorten(entries, _ROWS)

    inferred = {value.name: _shape(value.shape) for value in result.values}
    ends = [(name, ("input", kind, "")) for name, kind in result.inputs.items()]
    ends += [(name, ("output", kind, inferred.get(name, ""))) for name, kind in result.outputs.items()]
    interface = [(side, name, *types) for name, (side, *types) in (ends if everything else grouped(ends))]
    accepted = [(name, (result.sizes[name], _accepted(sizes))) for name, sizes in result.accepted_sizes.items()]
    dimensions = [(name, *said) for name, said in (accepted if everything else grouped(accepted))]
    values = [(v.name, v.op, v.dtype + _shape(v.shape)) for v in result.values if everything or not v.resolved]
    resolved = sum(value.resolved for value in result.values)
    operators = list(map(_operator_row, result.operators))
    remaining = sorted(result.remaining_shuffles, key=lambda s: (s.view is not False, -(s.bytes or 0)))
    groups = [(" ".join(ops), count) for ops, count in Counter(g.ops for g in result.fusion_groups).most_common()]
    parts = [
        _headline(result),
        listing(["", "Name", "Declared", "Inferred"], interface, "<<<<"),
        listing(["Dimension", "Counted at", "The graph allows"], dimensions, "<><"),
        [
            f"Shapes: the inputs' sizes determine {resolved:,} of {plural(len(result.values), 'value')}.",
            *listing(["Value" if everything else "Undetermined value", "Made by", "Type"], values, "<<<"),
        ],
        listing(["Operator", "Count", "Arithmetic", "Traffic", "Weights"], operators, "<"),
        [
            f"Shuffles: {_tally(result.shuffles)}. After optimizing for {result.target}: {_tally(remaining)}.",
            *findings([(_describe(s), f"Why it stays: {s.reason}.", s.node) for s in remaining]),
        ],
        [f"Fusion groups: {len(result.fusion_groups):,}.", *listing(["Elementwise kernel", "Times"], groups, "<")],
        [
            f"TensorRT blockers: {len(result.blockers) or 'none known'}.",
            *findings([(f"{b.op}: {b.problem}.", b.remedy, b.node) for b in result.blockers]),
        ],
    ]
    return "\n\n".join("\n".join(lines) for lines in parts if lines)


def _shorten(everything: bool, items: list[str], most: int) -> list[str]:
    if everything or len(items) <= most + 1:
        return items
    return [*items[:most], f"and {len(items) - most:,} more (--all)"]


def _headline(result: InspectResult) -> list[str]:
    opsets = ", ".join(f"{domain} {version}" for domain, version in result.opsets.items())
    least = "" if all(value.resolved for value in result.values) else "at least "
    totals = f"{least}{_flops(result.flops) or '0 FLOP'} and {byte_size(result.traffic_bytes)} of traffic before fusion"
    return [
        plain(f"{result.model or 'Model'}: IR {result.ir_version}, {opsets}"),
        f"{plural(result.nodes, 'node')}, {byte_size(result.weight_bytes)} of weights, {totals}",
    ]


def _operator_row(cost: OperatorCost) -> tuple[str, ...]:
    work = [_flops(cost.flops), byte_size(cost.traffic_bytes) if cost.traffic_bytes else ""]
    if cost.uncounted == cost.count:
        work = ["unknown", "unknown"]
    elif cost.uncounted:
        work = [figure and f"at least {figure}" for figure in work]
    return cost.op, f"{cost.count:,}", *work, byte_size(cost.weight_bytes) if cost.weight_bytes else ""


def _accepted(sizes: Accepted) -> str:
    if sizes.equals or sizes.least == sizes.greatest:
        return sizes.equals or f"only {sizes.least}"
    steps = {1: "", None: ", with gaps"}.get(sizes.step, f", in steps of {sizes.step}")
    return f"{sizes.least} {'or more' if sizes.greatest is None else f'to {sizes.greatest}'}{steps}"


def _shape(shape: Sequence[int | str] | None) -> str:
    return f"[{'...' if shape is None else ', '.join(map(str, shape))}]"


def _flops(count: int) -> str:
    return byte_size(count).removesuffix("B") + "FLOP" if count else ""


def _describe(shuffle: Shuffle) -> str:
    size = "" if shuffle.bytes is None else f" of {byte_size(shuffle.bytes)}"
    return f"{shuffle.op} {_shape(shuffle.source)} -> {_shape(shuffle.shape)}, {_KINDS[shuffle.view]}{size}"


def _tally(shuffles: Sequence[Shuffle]) -> str:
    copies = [shuffle.bytes for shuffle in shuffles if shuffle.view is False]
    if not copies:
        return f"{len(shuffles):,}"
    least = "at least " if None in copies else ""
    return f"{len(shuffles):,}, of which {len(copies):,} must copy {least}{byte_size(sum(filter(None, copies)))}"
