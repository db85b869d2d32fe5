"""Slicing a graph into fusion groups."""

import graphlib
import itertools
import random

import pytest

from onnxopt.analysis.groups import Predicate, fusion_groups
from onnxopt.graph import from_proto
from tests.passes.programs import program
from tests.support import parse


def sliced(model, *arguments, **options):
    groups = fusion_groups(from_proto(model).graph, *arguments, **options)
    return sorted(" ".join(node.op for node in group.nodes) for group in groups)


@pytest.mark.parametrize(
    ("text", "groups"),
    [
        ("x[4]: Add(Exp(x), Neg(x))", ["Exp Neg Add"]),
        ("x[4]: e = Exp(Abs(x)); Neg(Add(e, Softmax(e)))", ["Abs Exp", "Add Neg"]),
        ("x[4]: a, b = Split(Exp(Abs(x)), [2,2]); Mul(Tanh(a), b)", ["Abs Exp", "Split Tanh Mul"]),
        ("x[4]: e = Exp(Abs(x)); RandomNormalLike(e); Neg(Tanh(e))", ["Abs Exp", "Tanh Neg"]),
        ("x[4]: Softmax(Exp(x))", []),
        ("x[4]: e = Exp(Abs(x)); e; Identity(e)", ["Abs Exp"]),
    ],
)
def test_elementwise_groups(text, groups):
    assert sliced(program(text)) == groups


def test_subgraphs_are_sliced_too():
    model = parse("""g (float[4] x, bool c) => (float[4] y) { y = If (c) <
        then_branch = a () => (float[4] p) { e = Exp (x) p = Neg (e) },
        else_branch = b () => (float[4] q) { q = Abs (x) }> }""")
    assert sliced(model) == ["Exp Neg"]
    assert sliced(model, min_size=1) == ["Abs", "Exp Neg"]


def is_acyclic(nodes, cluster):
    sorter = graphlib.TopologicalSorter()
    for node in nodes:
        sources = {cluster.get(value.producer, value.producer) for value in node.inputs if value.producer}
        sorter.add(own := cluster.get(node, node), *sources - {own})
    try:
        sorter.prepare()
    except graphlib.CycleError:
        return False
    return True


def test_random_groups_make_no_cycle_and_no_two_neighbours_could_merge():
    for rng in map(random.Random, range(200)):
        lines = [
            f"v{at} = {rng.choice(['Add', 'Add', 'Mul'])} (v{rng.randrange(at)}, v{rng.randrange(max(at - 3, 0), at)})"
            for at in range(1, 25)
        ]
        graph = from_proto(parse(f"g (float v0) => (float v24) {{ {' '.join(lines)} }}")).graph
        groups = fusion_groups(graph, Predicate(lambda node: node.op == "Add"), min_size=1)
        cluster = {node: at for at, group in enumerate(groups) for node in group.nodes}
        assert set(cluster) == {node for node in graph.nodes if node.op == "Add"}
        assert is_acyclic(graph.nodes, cluster)
        for (a, first), (b, second) in itertools.permutations(enumerate(groups), 2):
            if set(first.outputs) & set(second.inputs):
                assert not is_acyclic(graph.nodes, {node: a if at == b else at for node, at in cluster.items()})
