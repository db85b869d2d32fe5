"""Unrolled cells become one recurrent operator."""

import pytest

from tests.passes.programs import leaves
from tests.support import ops

INPUTS = "x1[2,3] x2[2,3] x3[2,3] h0[2,4] s0[2,4]"


def lstm(t, weights="W", x=None):
    gates = f"Add(Gemm({x or f'x{t}'}, {weights}[3,16], B[16]), MatMul(h{t - 1}, R[4,16]))"
    return f"""i{t}, f{t}, g{t}, o{t} = Split<axis=1>({gates}, [4,4,4,4]);
        s{t} = Add(Mul(s{t - 1}, Sigmoid(f{t})), Mul(Sigmoid(i{t}), Tanh(g{t})));
        h{t} = Mul(Sigmoid(o{t}), Tanh(s{t}))"""


def gru(t, blend):
    return f"""a{t}, b{t}, d{t} = Split<axis=1>(Gemm<transB=1>(x{t}, W[12,3], A[12]), [4,4,4]);
        e{t}, f{t}, g{t} = Split<axis=1>(Gemm<transB=1>(h{t - 1}, R[12,4], B[12]), [4,4,4]);
        z{t} = Sigmoid(Add(b{t}, f{t}));
        n{t} = Tanh(Add(d{t}, Mul(Sigmoid(Add(a{t}, e{t})), g{t})));
        h{t} = {blend.format(z=f"z{t}", n=f"n{t}", h=f"h{t - 1}")}"""


def rolled_up(steps, inputs=INPUTS):
    return ops(leaves(f"{inputs}: {';'.join(steps)}; h1; h3", force=("recurrences",)))


def test_lstm_cells():
    left = rolled_up([lstm(1), lstm(2), lstm(3), "s3"])
    assert left["LSTM"] == 1
    assert "Sigmoid" not in left


@pytest.mark.parametrize(("evidence", "count"), [("s3", 0), ("Reshape(h0, [0,2,-1])", 1), ("Gather(h0, 0)", 1)])
def test_a_dynamic_batch_must_be_known_to_have_a_row(evidence, count):
    one_batch = "Concat<axis=1>(x1, x2, x3, h0, s0)"
    assert rolled_up([lstm(1), lstm(2), lstm(3), one_batch, evidence], INPUTS.replace("[2,", "[N,"))["LSTM"] == count


@pytest.mark.parametrize("widths", ["1,4,4,4", "4,1,4,4", "4,4,1,4", "4,4,4,1"])
def test_cells_with_a_broadcast_gate_are_left(widths):
    steps = [lstm(t).replace("4,4,4,4", widths).replace("16]", "13]") for t in (1, 2, 3)]
    assert "LSTM" not in rolled_up(steps)


def test_gru_cells_whose_reset_gate_is_broadcast_are_left():
    steps = [gru(t, "Add({n}, Mul({z}, Sub({h}, {n})))").replace("[4,4,4]", "[1,4,4]") for t in (1, 2, 3)]
    assert "GRU" not in rolled_up([step.replace("[12", "[9") for step in steps])


def test_cells_with_other_weights_are_left():
    assert "LSTM" not in rolled_up([lstm(1), lstm(2, "V"), lstm(3)])


def test_cells_that_read_their_own_results_are_left():
    assert "LSTM" not in rolled_up([lstm(1), *(lstm(t, x=f"Slice(h{t - 1}, [0], [3], [1])") for t in (2, 3))])


@pytest.mark.parametrize(
    ("blend", "count"),
    [
        ("Add(Mul(Sub(1.0, {z}), {n}), Mul({z}, {h}))", 1),
        ("Add({n}, Mul({z}, Sub({h}, {n})))", 1),
        ("Add({n}, Mul({z}, {h}))", 0),
    ],
)
def test_gru_cells(blend, count):
    assert rolled_up([gru(t, blend) for t in (1, 2, 3)])["GRU"] == count
