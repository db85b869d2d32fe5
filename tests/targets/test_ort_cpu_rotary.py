import pytest

from tests.passes.programs import leaves
from tests.support import SIZES, ops

CPU = {"target": "ort-cpu", "processor": "avx2", "opset": 23, "sizes": {"B": 1, "S": 128}}
TURNED = "Concat<axis=-1>(Neg(Slice(x, [32], [64], [3])), Slice(x, [0], [32], [3]))"
DOUBLED = "Concat<axis=-1>(f, f)"


def rotation(inputs, angles=DOUBLED, turned=TURNED):
    """The Concat proves that the angles do not broadcast x to a larger batch or length."""
    return f"{inputs}: a = {angles}; Concat<axis=-1>(x, Add(Mul({turned}, Sin(a)), Mul(Cos(a), x)))"


@pytest.mark.parametrize(
    "text",
    [
        rotation("x[B,8,S,64] f[B,1,S,32]"),
        rotation("x[B,8,S,64] f[S,32]"),
        rotation("x[B,S,8,64] f[1,S,1,32]"),
        rotation("x[B,8,S,64] int64 i[B,S]", "Unsqueeze(Gather(Tile(W[4,32], [1,2]), i), [1])"),
    ],
)
def test_a_rotation_is_one_operator(text):
    left = ops(leaves(text, at=[*SIZES, (0, 2), (2, 0)], **CPU))
    assert (left["RotaryEmbedding"], left["Neg"]) == (1, 0)


@pytest.mark.parametrize(
    ("text", "change"),
    [
        (rotation("x[B,8,S,64] f[S,32]"), {"opset": 22}),
        (rotation("x[B,8,S,64] f[S,32]"), {"target": "portable"}),
        (rotation("x[B,8,S,64] f[S,64]", "Neg(f)"), {}),
        (rotation("x[B,8,S,64] f[8,S,32]"), {}),
        (rotation("x[B,8,S,64] f[S,32]", turned=TURNED.replace("[32], [64]", "[31], [63]")), {}),
    ],
)
def test_it_stays_in_parts(text, change):
    assert not ops(leaves(text, **(CPU | change)))["RotaryEmbedding"]
