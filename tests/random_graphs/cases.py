"""From a seed to a model, its feeds and the options to optimize it with."""

from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnxopt.pipeline.catalog import PASSES
from tests.random_graphs import motifs
from tests.random_graphs.draft import (
    BATCH,
    LENGTH,
    RUNS,
    STRETCHED,
    WIDTH,
    Draft,
    Scope,
    Tensor,
    at_run,
    fits,
    in_runs,
    is_static,
)
from tests.support import nodes

OPTIONAL = [name for name, entry in PASSES.items() if entry.optional]


class Case(NamedTuple):
    model: onnx.ModelProto
    feeds: list[dict]
    """The original must run on the first RUNS. Any others have empty tensors, and count if they are valid for it."""


def symbol(dim):
    """A name that says a dynamic dimension's size in each run."""
    return dim if is_static(dim) else "n" + "_".join(map(str, in_runs(dim)))


def pruned(case):
    """The case without what no output needs."""
    graph = case.model.graph
    needed, kept = {value.name for value in graph.output}, []
    for node in reversed(graph.node):
        if needed.intersection(node.output):
            kept.append(node)
            needed.update(name for inner in nodes(onnx.GraphProto(node=[node])) for name in inner.input)
    inputs, weights = ([x for x in field if x.name in needed] for field in (graph.input, graph.initializer))
    graph = helper.make_graph(kept[::-1], "random", inputs, graph.output, weights)
    model = helper.make_model(graph, ir_version=case.model.ir_version, opset_imports=case.model.opset_import)
    model.graph.value_info.extend(info for info in case.model.graph.value_info if info.name in needed)
    model.functions.extend(case.model.functions)
    return Case(model, [{x.name: feed[x.name] for x in inputs} for feed in case.feeds])


def enclosed(d, outputs):
    """Move the last nodes into a branch or a loop's body, so that patterns straddle its edge."""
    scope = d.scopes[0]
    inner = Scope(scope.nodes[(cut := d.randrange(len(scope.nodes))) :])
    made = [y for y in outputs if any(y.name in node.output for node in inner.nodes)]
    if not made or d.opset < 11 or not all(fits(at_run(y.shape, run)) for y in made for run in range(RUNS)):
        return outputs
    del scope.nodes[cut:]
    if d.chance(0.5):
        results = [d.tensor(y.dtype, y.shape) for y in made]
        with d.subgraph() as other:
            others = [d.op("Identity", d.input(y.shape, y.dtype)) for y in made]
        branches = {"then_branch": motifs.body(inner, [], made), "else_branch": motifs.body(other, [], others)}
        node = helper.make_node("If", [d.input((), np.bool_).name], [y.name for y in results], **branches)
    else:
        results, running = [d.tensor(y.dtype, (2, *y.shape)) for y in made], d.tensor(np.bool_, ())
        body = motifs.body(inner, [d.tensor(np.int64, ()), running], [running, *made])
        node = helper.make_node("Loop", [d.constant(2).name, ""], [y.name for y in results], body=body)
    return [y for y in outputs if y not in made] + d.add(node, results)


def fed(d, name):
    """Turn a weight or a parameter into an input."""
    array = d.weights.pop(name)
    d.inputs.append(Tensor(d, name, array.dtype, array.shape))
    for feed in d.feeds:
        feed[name] = array


def emptied(d, dim):
    """The first run's feed, with a size of 0 for one dynamic dimension and its multiples."""

    def cut(own):
        if is_static(own) or (own != STRETCHED and own // dim * dim != own):
            return slice(None)
        return slice(1 if own == STRETCHED else 0)

    return {x.name: d.feeds[0][x.name][(*map(cut, x.shape), ...)] for x in d.inputs}


def empty_feeds(d):
    """One for each dynamic dimension that the inputs have, and one with all of them at 0."""
    present = [dim for dim in (BATCH, LENGTH, WIDTH) if any(dim in x.shape for x in d.inputs)]
    feeds = [emptied(d, dim) for dim in present if d.may_be_empty]
    if len(feeds) > 1:
        shapes = {x.name: np.min([feed[x.name].shape for feed in feeds], axis=0) for x in d.inputs}
        feeds.append({name: d.feeds[0][name][(*map(slice, shape), ...)] for name, shape in shapes.items()})
    return feeds


def declarations(d, feeds):
    """The inputs and the feeds that fit them. Now and then the sizes of one feed, 0 and 1 included, are fixed."""
    if d.chance(0.12):
        feed = d.choice([feeds[1], *feeds[RUNS:], *feeds[RUNS:]])
        return [x.info(feed[x.name].shape) for x in d.inputs], [feed]
    unnamed = d.choice([None, None, "None", "unk"])
    reuse = d.choice([0, 0, 0.5, 1])

    def declared(dim):
        """Exporters give one name to axes of different sizes."""
        if is_static(dim):
            return dim
        return unnamed if d.chance(0.07) else symbol(LENGTH if d.chance(reuse) else dim)

    return [x.info(list(map(declared, x.shape))) for x in d.inputs], feeds


def stale_shapes(d, outputs):
    """What an exporter that traced the first run would have stored for some value."""
    dynamic = [y for y in d.visible() if not is_static(*y.shape) and y not in outputs]
    return [y.info(at_run(y.shape, 0)) for y in d.sample(dynamic, 1)] if dynamic and d.chance(0.03) else []


def generate(seed):
    d = Draft(seed)
    x, ends = d.input(d.dims(0, 1, 2, 2, 2, 3, 3, 3, 4, 4, 4, 5)), []
    for _ in range(d.choice([1, 2, 2, 3, 3, 4])):
        if d.chance(0.2) and (earlier := [y for y in d.visible() if y.dtype == d.dtype]):
            ends.append(x)
            x = d.choice(earlier)
        x = motifs.grown(d, x, 1)
    shared = d.sample(d.visible(), min(len(d.visible()), d.choice([0, 0, 0, 1, 2])))
    outputs = [y for y in dict.fromkeys([x, *ends, *shared]) if y not in d.inputs] or [d.op("Identity", x)]
    if d.chance(0.12):
        outputs = enclosed(d, outputs)
    for name in d.sample(list(d.weights), min(len(d.weights), d.choice([0] * 12 + [1, 2]))):
        fed(d, name)
    inputs, feeds = declarations(d, d.feeds + empty_feeds(d))
    graph = helper.make_graph(
        d.scopes[0].nodes,
        "random",
        inputs,
        [y.info([None] * y.rank) for y in outputs],
        [numpy_helper.from_array(array, name) for name, array in d.weights.items()],
        value_info=stale_shapes(d, outputs) if len(feeds) > 1 else [],
    )
    opsets = [helper.make_opsetid("", d.opset)]
    ir_version = max(helper.find_min_ir_version_for(opsets), 8 if d.functions else 4)
    opsets += [helper.make_opsetid("local", 1)] if d.functions else []
    opsets += [helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=ir_version, functions=d.functions)
    return pruned(Case(model, feeds))


def example_sizes(rng):
    """Sizes to plan for. Large ones make rewrites pay that tiny tensors would not."""
    return {symbol(dim): rng.choice([1, 16, 300, 100_000]) for dim in (BATCH, LENGTH, WIDTH, STRETCHED)}


def options(rng):
    """Passes forced, skipped or selected."""
    kind = rng.random()
    if kind < 0.6:
        return {"force": tuple(rng.sample(OPTIONAL, rng.choice([1, 4, len(OPTIONAL)])))}
    if kind < 0.8:
        return {"skip": tuple(rng.sample(list(PASSES), rng.choice([1, 3, 8])))}
    return {"passes": tuple(rng.sample(list(PASSES), rng.choice([2, 8, 16])))}
