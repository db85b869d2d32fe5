"""Long ways of moving rows are one Gather."""

import pytest

from tests.passes.programs import leaves
from tests.support import ops


def rolled(x, axis):
    return f"Concat<axis={axis}>(Slice({x}, [3], [99], [{axis}]), Slice({x}, [0], [3], [{axis}]))"


@pytest.mark.parametrize(("axis", "fires"), [(2, True), (3, False)])
def test_a_roll_and_a_window_partition_if_rows_stay_whole(axis, fires):
    windows = f"Reshape(T013245(Reshape({rolled('r', axis)}, [1,2,7,2,7,32])), [4,49,32])"
    result = leaves(f"x[1,14,14,32]: r = {rolled('x', 1)}; {windows}")
    assert (set(ops(result)) == {"Reshape", "Gather"}) == fires
