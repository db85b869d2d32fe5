"""Shape functions for `ai.onnx.ml`: decision trees, linear models and their preprocessing.

A model takes a matrix with one sample in each row. ONNX Runtime takes a vector as a single row.
"""

from __future__ import annotations

from collections.abc import Sized

from onnx import TensorProto

from onnxopt.graph import Node, NotConstant, Type, Value
from onnxopt.symbolic import Dim, product

PREFIX = "ai.onnx.ml::"
_FLOAT = TensorProto.FLOAT


def is_classical(op: str) -> bool:
    return op.startswith(PREFIX)


def coefficient_bytes(node: Node) -> int:
    """The size of the weights that a linear model holds as attributes. It is 0 for any other node."""
    if not is_classical(node.op):
        return 0
    return 4 * sum(len(node.attrs.get(name, ())) for name in ("coefficients", "support_vectors"))


def _samples(x: Value) -> Dim:
    if x.rank not in (1, 2):
        raise NotConstant("the samples are no rows of a matrix")
    return x.shape[0] if x.rank == 2 else 1


def _first_given(node: Node, *names: str) -> Sized:
    for name in names:
        if node.attrs.get(name):
            items: Sized = node.attrs[name]
            return items
    raise NotConstant(f"it has no {names[0]}")


def as_floats(node: Node) -> Type:
    return Type(_FLOAT, node.inputs[0].type.shape)


def extracted_features(node: Node) -> Type:
    x, indices = node.inputs
    return Type(x.dtype, (*(x.shape[:-1] or (1,)), product(indices.shape)))


def joined_features(node: Node) -> Type:
    return Type(_FLOAT, (_samples(node.inputs[0]), sum(node.attrs["inputdimensions"])))


def one_hot(node: Node) -> Type:
    return Type(_FLOAT, (*node.inputs[0].shape, len(_first_given(node, "cats_int64s", "cats_strings"))))


def regression(node: Node) -> Type:
    x = node.inputs[0]
    targets = node.attrs["n_targets"] if "Tree" in node.op else node.attrs.get("targets", 1)
    return Type(x.dtype if node.op == PREFIX + "TreeEnsemble" else _FLOAT, (_samples(x), targets))


def classification(node: Node) -> list[Type]:
    """The labels, and the scores."""
    samples = _samples(node.inputs[0])
    classes = len(_first_given(node, "classlabels_strings", "classlabels_ints", "classlabels_int64s"))
    label_type = TensorProto.STRING if node.attrs.get("classlabels_strings") else TensorProto.INT64
    return [Type(label_type, (samples,)), Type(_FLOAT, (samples, _scores(node, classes)))]


def _scores(node: Node, classes: int) -> int:
    """How many scores a classifier gives for a sample."""
    if node.op == PREFIX + "LinearClassifier":
        rows = len(_first_given(node, "intercepts"))
        return 2 if (rows, classes) == (1, 2) else rows
    votes_in_pairs = sum(node.attrs.get("vectors_per_class", ())) > 0 and not node.attrs.get("prob_a")
    return max(classes * (classes - 1) // 2, 2) if votes_in_pairs else classes
