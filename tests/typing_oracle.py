"""Holds inferred types against the values of real runs."""

import numpy as np
import onnx

from onnxopt.analysis.shapes import Shapes
from onnxopt.graph import from_proto
from onnxopt.symbolic import Expr, evaluate, symbols
from tests.support import session


def typed(model):
    """The editable model with every value typed, and its main graph's results by name."""
    editable = from_proto(model)
    Shapes(editable)
    return editable, {value.name: value for node in editable.graph.sorted() for value in node.outputs if value.name}


class Sizes:
    """The size of each symbol and unknown in one run. Each is set where it first stands alone as a dimension."""

    def __init__(self):
        self.known = {}

    def assert_holds(self, value, array):
        if not isinstance(array, np.ndarray | np.generic):
            assert value.type.shape is None, f"{value.name} is no tensor"
            return
        dtype, shape, data, _ = value.type
        where = f"{value.producer or value.name} is {array.dtype}{list(array.shape)}, not {value.type[:3]}"
        if dtype and array.dtype.kind != "U":
            assert onnx.helper.tensor_dtype_to_np_dtype(dtype) == array.dtype, where
        if shape is None:
            return
        assert len(shape) == array.ndim, where
        pairs = [*zip(shape, array.shape, strict=True), *(zip(data, array.flat, strict=True) if data else ())]
        for dim, number in pairs:
            if isinstance(dim, Expr) and dim.atom and not dim.atom.args:
                self.known.setdefault(dim.atom, int(number))
            if dim is not None and symbols(dim) <= self.known.keys():
                assert evaluate(dim, self.known.__getitem__) == number, where


def assert_types_hold(model, feeds):
    """Check each tensor of the main graph on each feed that the model accepts. Gives the number of such feeds."""
    editable, values = typed(model)
    values = {name: value for name, value in values.items() if not value.type.container}
    exposed = onnx.ModelProto()
    exposed.CopyFrom(model)
    del exposed.graph.output[:]
    exposed.graph.output.extend(onnx.ValueInfoProto(name=name) for name in values)
    runner, accepted = session(exposed), 0
    for feed in feeds:
        try:
            arrays = runner.run(None, feed)
        except Exception:  # the runtime's errors have no common base
            continue
        accepted += 1
        sizes = Sizes()
        for value in editable.graph.inputs:
            if value.name in feed:
                sizes.assert_holds(value, feed[value.name])
        for value, array in zip(values.values(), arrays, strict=True):
            sizes.assert_holds(value, array)
    return accepted
