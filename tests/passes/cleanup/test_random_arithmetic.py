"""Random programs that compute shapes from shapes keep their results, and their inferred types hold."""

import random

import numpy as np
import pytest

from tests.passes.cleanup.support import CLEANUP
from tests.support import feeds, optimized, parse, session
from tests.typing_oracle import assert_types_hold

SIZES = [(4, 6), (1, 1), (2, 3), (6, 1), (5, 8), (3, 3)]


class Program:
    """Matrices, and one-element integer vectors that stand for sizes."""

    def __init__(self, seed):
        self.rng, self.lines, self.constants = random.Random(seed), [], {}
        self.matrices, self.sizes = ["x"], []
        for _ in range(self.rng.randint(2, 7)):
            self.rng.choice([self.read, self.compute, self.compute, self.use, self.use])()
        self.use()

    def add(self, call):
        self.lines.append(f"v{len(self.lines)} = {call}")
        return f"v{len(self.lines) - 1}"

    def numbers(self, *items):
        return self.constants.setdefault(items, f"k{len(self.constants)}")

    def size(self):
        if self.rng.random() < 0.3:
            return self.numbers(self.rng.choice([-2, -1, 0, 1, 2, 3]))
        if not self.sizes:
            self.read()
        return self.rng.choice(self.sizes[-3:])

    def pair(self):
        return self.add(f"Concat<axis=0>({self.size()}, {self.size()})")

    def read(self):
        shape = self.add(f"Shape({self.rng.choice(self.matrices)})")
        self.sizes.append(self.add(f"Gather({shape}, {self.numbers(self.rng.choice([0, 1, -1]))})"))

    def compute(self):
        op = self.rng.choice(["Add", "Sub", "Mul", "Div", "Mod", "Min", "Max", "Equal", "Less"])
        second = self.numbers(self.rng.choice([2, 3, -2])) if op in ("Div", "Mod") else self.size()
        result = self.add(f"{op}({self.size()}, {second})")
        if op in ("Equal", "Less"):
            result = self.add(f"Where({result}, {self.size()}, {self.size()})")
        self.sizes.append(result)

    def use(self):
        x, axis = self.rng.choice(self.matrices[-2:]), self.numbers(self.rng.choice([0, 1]))
        step = self.numbers(self.rng.choice([1, 1, 2, -1, -2]))
        calls = [
            lambda: f"Slice({x}, {self.size()}, {self.size()}, {axis}, {step})",
            lambda: f"Reshape({x}, {self.pair()})",
            lambda: f"Reshape({x}, {self.add(f'Concat<axis=0>({self.size()}, {self.numbers(-1)})')})",
            lambda: f"Expand({x}, {self.pair()})",
            lambda: f"Tile({x}, {self.pair()})",
            lambda: f"Pad({x}, {self.add(f'Concat<axis=0>({self.pair()}, {self.numbers(0, 1)})')})",
            lambda: f"ConstantOfShape<value=float[1]{{1}}>({self.pair()})",
            lambda: f"Mul({x}, {self.rng.choice(self.matrices)})",
            lambda: f"Transpose({x})",
        ]
        self.matrices.append(self.add(self.rng.choice(calls)()))

    def model(self, opset):
        constants = ", ".join(f"int64[{len(v)}] {k} = {{{str(list(v))[1:-1]}}}" for v, k in self.constants.items())
        body = " ".join(self.lines)
        return parse(f"g (float[N,M] x) => (float[?,?] {self.matrices[-1]}) <{constants}> {{ {body} }}", opset)


def assert_sound(seed, sizes=SIZES):
    model = Program(seed).model(13 if seed % 2 else 18)
    try:
        before = session(model)
    except Exception:  # the program is invalid at every size
        return
    assert_types_hold(model, feeds(model, sizes))
    result = optimized(model, passes=CLEANUP)
    for feed in feeds(model, sizes):
        try:
            expected = before.run(None, feed)
        except Exception:  # it does not accept this size
            continue
        np.testing.assert_array_equal(session(result).run(None, feed)[0], expected[0], strict=True)


@pytest.mark.parametrize("batch", range(4))
def test_random_programs(batch):
    for seed in range(batch * 50, batch * 50 + 50):
        assert_sound(seed)
