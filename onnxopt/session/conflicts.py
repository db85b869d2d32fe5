"""Names the two inputs that disagree on a dimension which they share, and the node where they meet."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from onnxopt.analysis.size_space import describe
from onnxopt.data.specs import InputSpec
from onnxopt.graph import Model, Node, Value


def mismatch(model: Model, specs: Sequence[InputSpec], shapes: Mapping[str, Sequence[int]]) -> str:
    """Empty if these shapes give each dimension one size."""
    first: dict[str, tuple[str, int]] = {}
    for spec in specs:
        for dim, size in zip(spec.shape or (), shapes.get(spec.name, ()), strict=False):
            other, known = first.setdefault(dim, (spec.name, size)) if isinstance(dim, str) else (spec.name, size)
            if known != size and other != spec.name:
                node = _meeting(model, other, spec.name)
                place = f" They meet at {describe(node)}." if node else ""
                return (
                    f"The inputs {other!r} and {spec.name!r} share the dimension {dim!r}, "
                    f"which is given as both {known} and {size}.{place}"
                )
    return ""


def _meeting(model: Model, *names: str) -> Node | None:
    """The first node that reads the contents of both inputs."""
    reached: list[set[Value]] = [{value for value in model.graph.inputs if value.name == name} for name in names]
    for node in model.graph.walk():
        touched = [values for values in reached if not values.isdisjoint(node.inputs)]
        if len(touched) == len(reached):
            return node
        for values in touched if node.op not in ("Shape", "Size") else ():
            values.update(node.outputs)
    return None
