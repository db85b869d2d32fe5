"""The choice of a region's layout, held against brute force."""

import itertools
import random

import pytest

from onnxopt.passes.shuffles.mincut import Choice
from tests.passes.programs import leaves
from tests.support import ops, optimized


def subsets(items):
    return (set(chosen) for size in range(len(items) + 1) for chosen in itertools.combinations(items, size))


def random_sum(rng, items):
    """A Choice, and the same sum as a function of the switched items."""
    choice, terms = Choice(), []
    for _ in range(rng.randint(1, 10)):
        some, cost = rng.sample(items, rng.randint(1, 3)), rng.randint(1, 9)
        if_kept, condition = rng.random() < 0.5, rng.sample(items, rng.randint(0, 1))
        (choice.if_any_kept if if_kept else choice.if_any_switched)(some, cost, *condition)
        terms.append((some, cost, if_kept, condition))

    def total(switched):
        return sum(
            cost
            for some, cost, if_kept, condition in terms
            if any((item in switched) != if_kept for item in some)
            and all((c in switched) == if_kept for c in condition)
        )

    return choice, total


def test_the_cut_is_the_least_sum_with_its_smallest_and_largest_sets():
    items = list(range(6))
    for rng in map(random.Random, range(300)):
        choice, total = random_sum(rng, items)
        least = min(map(total, subsets(items)))
        best = [chosen for chosen in subsets(items) if total(chosen) == least]
        assert choice.cost_of_keeping == total(set())
        assert choice.solve(items) == (least, set.intersection(*best), set.union(*best))


def random_graph(rng, layouts):
    """Elementwise nodes after three inputs, as the values that each reads; each value's layout; and the outputs'."""
    count = 3 + rng.randint(2, 8 if len(layouts) == 2 else 4)
    nodes = [{0, 1, 2}, *({at - 1, rng.randrange(at)} for at in range(4, count))]
    outputs = [(value, rng.choice(layouts)) for value in sorted({count - 1, rng.randrange(3, count)})]
    return nodes, [rng.choice(layouts) for _ in range(count)], outputs


def transposes(nodes, layout, outputs):
    """One for each layout that a value is wanted in and not made in."""
    wanted = {(value, layout[at]) for at, operands in enumerate(nodes, 3) for value in operands} | set(outputs)
    return sum(order != layout[value] for value, order in wanted)


def optimized_and_best(seed, shape):
    layouts = list(itertools.permutations(range(len(shape))))
    nodes, layout, outputs = random_graph(random.Random(seed), layouts)

    def read(value, order):
        return f"T{''.join(str(layout[value].index(axis)) for axis in order)}(n{value})"

    inputs = " ".join(f"n{at}[{','.join(str(shape[axis]) for axis in layout[at])}]" for at in range(3))
    lines = [
        f"n{at} = Tanh(Sum({','.join(read(v, layout[at]) for v in operands)}))" for at, operands in enumerate(nodes, 3)
    ]
    result = leaves(f"{inputs}: {'; '.join([*lines, *itertools.starmap(read, outputs)])}", at=[(1,)])
    assert ops(optimized(result)) == ops(result)
    choices = itertools.product(layouts, repeat=len(nodes))
    return ops(result)["Transpose"], min(transposes(nodes, [*layout[:3], *choice], outputs) for choice in choices)


@pytest.mark.parametrize("shape", [(6, 8), (48, 64)])
def test_between_two_layouts_a_small_graph_gets_the_best_choice(shape):
    for seed in range(100):
        left, best = optimized_and_best(seed, shape)
        assert left == best, seed


def test_among_six_layouts_it_nearly_always_does():
    """A cut chooses between two, so this is a local search."""
    excess = [left - best for left, best in (optimized_and_best(seed, (3, 4, 5)) for seed in range(100))]
    assert 0 <= min(excess) <= sum(excess) <= 2
