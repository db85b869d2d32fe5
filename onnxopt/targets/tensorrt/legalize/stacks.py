"""A *stack* is a tensor whose first axis counts tensors of one shape: a scan output, or what stands for a sequence."""

from __future__ import annotations

from collections.abc import Sequence

from onnxopt.graph import NotConstant, Value
from onnxopt.passes.rules import Rewriter
from onnxopt.passes.shape_nodes import reshape
from onnxopt.symbolic import Shape
from onnxopt.targets.tensorrt.legalize.sizes import computed, flattened, length, unflattened


def well_shaped(rw: Rewriter, scan: Value, element: Shape, outside: Sequence[Value]) -> Value:
    """A scan output whose rows have the element's shape even after no trip at all, when a runtime can only guess it.

    The rewrite is refused unless that shape follows from values `outside` the loop, and so is the same in every trip.
    """
    sizes = [computed(rw, [dim], outside) for dim in element]
    if scan.shape[1:] == element:
        return scan
    stack = unflattened(rw, flattened(rw, scan), [length(rw, scan, 0), *sizes])
    stack.type = stack.type._replace(shape=(scan.shape[0], *element))
    return stack


def moved(rw: Rewriter, x: Value, source: int, destination: int) -> Value:
    """x with one axis in another place."""
    order = [axis for axis in range(x.rank) if axis != source]
    order.insert(destination, source)
    return x if source == destination else rw.op("Transpose", x, perm=order)


def concatenated(rw: Rewriter, stack: Value, axis: int) -> Value:
    """The rows of a stack, joined along one of their own axes."""
    count, *element = stack.shape
    element[axis] *= count
    if (result := reshape(rw, moved(rw, stack, 0, axis), element)) is None:
        raise NotConstant("no Reshape joins the rows at every size")
    return result
