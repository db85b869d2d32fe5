"""The dynamic axes of a model's inputs, and what they are called.

A declared name is no evidence. CLIP is exported with "batch" on its images and on its texts, and is run on one image
and three texts. So each axis is a symbol of its own in shape inference, while a name still gives all of its axes their
example size:

    image[batch, 8], text[batch, 4]      the symbols are batch and text[0]
    {"batch": 2}                         gives both the size 2
    {"batch": 1, "text[0]": 3}           gives each its own
"""

from __future__ import annotations

import re
from collections.abc import Mapping

from onnxopt.arguments import axis_label
from onnxopt.graph.core import Graph
from onnxopt.symbolic import Atom, Dim, Shape, substitute, symbol
from onnxopt.symbolic.polynomial import from_atom

_WORDS = r"-\s*\d+|none|null|nil|nan|n/?a|unk|unknown|undefined|unspecified|any|dyn|dynamic"
_PLACEHOLDER = re.compile(rf"[\W_]*(?:(?:{_WORDS})[\W_]*)?", re.IGNORECASE)


def is_placeholder(name: str | bytes) -> bool:
    """Whether a name only says that a size is unknown, as "?", "None" and "-1" do, and "unk__12" does not.

    Protobuf gives bytes for a name that is not UTF-8, which nobody could type.
    """
    return isinstance(name, bytes) or _PLACEHOLDER.fullmatch(name) is not None


def dimension_name(input_name: str, axis: int, declared: str | bytes) -> str:
    """What users call a dynamic axis: its declared name, or its label if that is missing or a placeholder."""
    return axis_label(input_name, axis) if is_placeholder(declared) else str(declared)


def dimension_names(graph: Graph) -> dict[str, str]:
    """The name of each dynamic axis of the tensor inputs, by its label."""
    names = {}
    for value in graph.inputs:
        for axis, dim in enumerate(value.info.type.tensor_type.shape.dim if value.info else ()):
            if not dim.HasField("dim_value") or dim.dim_value < 0:
                names[axis_label(value.name or "", axis)] = dimension_name(value.name or "", axis, dim.dim_param)
    return names


def distinct_symbols(graph: Graph) -> dict[str, str]:
    """A different symbol for each dynamic axis, by its label. The first axis with some name is called by that name."""
    names = dimension_names(graph)
    taken, symbols = set(names), {}
    for label, name in names.items():
        symbols[label] = label if name in taken else name
        taken.add(name)
    return symbols


def sizes_by_symbol(graph: Graph, sizes: Mapping[str, int]) -> dict[str, int]:
    """Sizes by name or by label, as sizes of the distinct symbols. A label wins over a name."""
    names = dimension_names(graph)
    found = {own: sizes.get(label, sizes.get(names[label])) for label, own in distinct_symbols(graph).items()}
    return {own: size for own, size in found.items() if size is not None}


def as_runtimes_see(shape: Shape, graph: Graph) -> Shape:
    """A shape with one symbol for all axes of a name. It predicts what a runtime does, and proves nothing."""
    while graph.owner:
        graph = graph.owner.graph
    names = dimension_names(graph)
    declared = {own: names[label] for label, own in distinct_symbols(graph).items()}

    def by_name(leaf: Atom) -> Dim:
        return symbol(declared[leaf.name]) if leaf.name in declared else from_atom(leaf)

    return tuple(substitute(dim, by_name) for dim in shape)
