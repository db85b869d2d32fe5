"""Views against copies, held against NumPy."""

import random

import numpy as np
import pytest

from onnxopt.analysis.shapes import Shapes
from onnxopt.analysis.views import views
from onnxopt.graph import from_proto
from onnxopt.layout import strides
from tests.layout.test_shuffle import regrouped
from tests.passes.programs import program


def stepped(rng, x, own):
    """One more operation: NumPy's result, and our strides for it."""
    match rng.choice(["transpose", "slice", "expand", "reshape", "reshape"]):
        case "transpose":
            perm = rng.sample(range(x.ndim), x.ndim)
            return x.transpose(perm), strides.transposed(own, perm)
        case "slice" if x.ndim:
            axis, step = rng.randrange(x.ndim), rng.choice([1, 2, -1])
            cut = slice(None, rng.choice([None, 2]) if step > 0 else None, step)
            return x[(slice(None),) * axis + (cut,)], strides.sliced(own, {axis: step})
        case "expand":
            shape = (2, *(rng.choice([1, 3]) if dim == 1 else dim for dim in x.shape))
            return np.broadcast_to(x, shape), strides.expanded(x.shape, own, shape)
    shape = regrouped(rng, x.size) or (1,)
    return x.reshape(shape), strides.reshaped(x.shape, own, shape)


def test_numpy_makes_a_view_exactly_where_we_do_and_with_the_same_strides():
    copies = 0
    for rng in map(random.Random, range(1000)):
        x = np.zeros(regrouped(rng, 48), np.uint8)
        own = strides.contiguous(x.shape)
        for _ in range(5):
            y, own = stepped(rng, x, own)
            assert (own is not None) == np.may_share_memory(x, y)
            copies += own is None
            x, own = y, strides.contiguous(y.shape) if own is None else own
            assert all(dim == 1 or a == b for dim, a, b in zip(x.shape, own, x.strides, strict=True))
    assert copies > 100


@pytest.mark.parametrize(("shape", "is_view"), [("[4,-1]", True), ("[-1]", False)])
def test_a_reshape_of_a_transposed_value_is_a_view_if_the_merged_axes_stay_contiguous(shape, is_view):
    model = from_proto(program(f"x[N,3,4]: Reshape(T201(x), {shape})"))
    Shapes(model)
    assert list(views(model).values()) == [True, is_view]
