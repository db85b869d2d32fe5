"""Splits and Concats along one axis cancel, in whole or in part, and nests of either flatten."""

from __future__ import annotations

import itertools

from onnxopt.graph import Node, Value
from onnxopt.layout import Shuffle, Step
from onnxopt.ops import axis_of
from onnxopt.ops.crossing import chain
from onnxopt.ops.parameters import numbers
from onnxopt.passes.chunks.parts import concat, sizes_along, split
from onnxopt.passes.rules import Refusal, Rewrite, Rewriter, rule
from onnxopt.passes.shuffles.chains import shuffled
from onnxopt.symbolic import Dim, product


def _along(value: Value, op: str, axis: int) -> Node | None:
    node = value.made_by(op)
    return node if node and axis_of(node) == axis else None


@rule("Concat")
def concat_of_parts(node: Node, rw: Rewriter) -> Rewrite:
    """concat(..., x_i, ..., x_j, ...) -> concat(..., x_ij, ...), for consecutive parts of split(x)."""
    if not any(value.made_by("Split") for value in node.inputs):
        return Refusal("it joins no parts")
    axis = axis_of(node)
    splits = dict.fromkeys(value.made_by("Split") for value in node.inputs)
    index = {part: at for each in splits if each for at, part in enumerate(each.outputs)}
    runs = itertools.groupby(enumerate(node.inputs), lambda at: (at[1].producer, index.get(at[1], 0) - at[0]))
    for _, run in runs:
        (at, first), *rest = run
        if not rest or not (source := _along(first, "Split", axis)):
            continue
        start, count, x = index[first], len(rest) + 1, source.inputs[0]
        before, after = node.inputs[:at], node.inputs[at + count :]
        if count == len(source.outputs):
            return concat(rw, [*before, x, *after], axis)
        if source.graph is node.graph and all(len(part.uses) == 1 for part in source.outputs[start : start + count]):
            sizes = numbers(sizes_along(source.outputs, axis))
            merged_sizes = [*sizes[:start], sum(sizes[start : start + count]), *sizes[start + count :]]
            parts = list(split(rw, x, axis, merged_sizes))
            merged = parts.pop(start)
            moved = dict(zip([*source.outputs[:start], *source.outputs[start + count :]], parts, strict=True))
            return moved | {node.output: concat(rw, [*before, merged, *after], axis)}
    return Refusal("no two of its inputs are neighbours that only it reads")


@rule("Concat")
def restacked_parts(node: Node, rw: Rewriter) -> Rewrite:
    """All the equal parts of split(x), each reshaped alike and joined in order along any axis -> a shuffle of x."""
    source = chain(node.inputs[0], private=True)[0].made_by("Split") if node.inputs else None
    if not source or len(source.outputs) != len(node.inputs) or len(node.inputs) < 2:
        return Refusal("it joins no whole set of parts")
    chains = [chain(value, private=True) for value in node.inputs]
    each = chains[0][1]
    if chains != [(part, each) for part in source.outputs] or each.steps or 0 in each.source:
        return Refusal("the parts are out of order, unequal or transposed")
    count, x, cut, joined = len(chains), source.inputs[0], axis_of(source), axis_of(node)
    stacked = Step.of((product(each.source[:cut]), count, product(each.source[cut:])), (1, 0, 2))
    dealt = Step.of((count, product(each.target[:joined]), product(each.target[joined:])), (1, 0, 2))
    return shuffled(rw, x, Shuffle(x.shape, stacked, ()).then(Shuffle((), dealt, node.output.shape)))


@rule("Split")
def split_of_concat(node: Node, rw: Rewriter) -> Rewrite:
    """split(concat(a, b, ...)) -> a Split or Concat for each segment between the cuts that they share."""
    axis = axis_of(node)
    if not (source := _along(node.inputs[0], "Concat", axis)):
        return Refusal("it cuts no Concat along the same axis")
    sides = [[value for value in values if value.shape[axis] != 0] for values in (source.inputs, node.outputs)]
    ends: list[dict[Dim, int]] = [
        {end: count for count, end in enumerate(itertools.accumulate(sizes_along(values, axis)), 1)} for values in sides
    ]
    shared = [(0, 0), *((count, ends[1][end]) for end, count in ends[0].items() if end in ends[1])]
    if shared[-1] != (len(sides[0]), len(sides[1])) or len(shared) < 3 or len(sides[1]) < len(node.outputs):
        return Refusal("they share no cut")
    segments = [(sides[0][a:b], sides[1][i:j]) for (a, i), (b, j) in itertools.pairwise(shared)]
    if len(source.output.uses) > 1 and any(len(joined) > 1 for joined, _ in segments):
        return Refusal("the Concat stays, and would be repeated")
    replacements: dict[Value, Value] = {}
    for joined, parts in segments:
        new_parts = split(rw, concat(rw, joined, axis), axis, sizes_along(parts, axis))
        replacements.update(zip(parts, new_parts, strict=True))
    return replacements


@rule("Concat")
def nested_concat(node: Node, rw: Rewriter) -> Rewrite:
    """concat(a, concat(b, c)) -> concat(a, b, c), when nothing else reads the inner one."""
    if not any(value.made_by("Concat") for value in node.inputs):
        return Refusal("it joins no Concat")
    axis, reader = axis_of(node), node.output.sole_consumer
    if reader and reader.op == "Concat" and axis_of(reader) == axis:
        return Refusal("the outermost Concat takes the whole nest")
    flat, pending = [], node.inputs[::-1]
    while pending:
        inner = _along(value := pending.pop(), "Concat", axis)
        if inner and len(value.uses) == 1:
            pending += inner.inputs[::-1]
        else:
            flat.append(value)
    return rw.op("Concat", *flat, axis=axis) if flat != node.inputs else Refusal("the inner Concats have other readers")


@rule("Split")
def nested_split(node: Node, rw: Rewriter) -> Rewrite:
    """A Split of a part of a Split -> one Split, when nothing else reads that part."""
    axis = axis_of(node)

    def inner(part: Value) -> Node | None:
        reader = part.sole_consumer
        is_split = reader and reader.op == "Split" and reader.graph is node.graph
        return reader if reader and is_split and axis_of(reader) == axis else None

    if not any(map(inner, node.outputs)):
        return Refusal("no part is cut again")
    flat, pending = [], list(node.outputs[::-1])
    while pending:
        if again := inner(part := pending.pop()):
            pending += again.outputs[::-1]
        else:
            flat.append(part)
    return dict(zip(flat, split(rw, node.inputs[0], axis, numbers(sizes_along(flat, axis))), strict=True))
