"""The shapes and the definitions of `ai.onnx.ml`, against ONNX Runtime's kernels."""

import numpy as np
import pytest

from onnxopt.analysis.shapes import Shapes
from onnxopt.graph import from_proto
from onnxopt.symbolic import is_resolved
from tests.ops.definitions.oracle import Dynamic, Weight, agrees, assert_types, call, declared, floats, refused
from tests.support import ops, optimized, session
from tests.tensorrt_support import blockers

ROWS = Dynamic(np.vstack([floats(6, 4) * 3, np.zeros((1, 4), np.float32), -np.ones((1, 4), np.float32)]), "N")
VECTOR = floats(4)
DOUBLES, INTEGERS = (Dynamic(ROWS.array.astype(dtype), "N") for dtype in (np.float64, np.int64))
WITH_NAN = Dynamic(np.where(ROWS.array > 1, np.float32("nan"), ROWS.array), "N")


def numbers(count):
    return floats(count).tolist()


SCALER = {"offset": numbers(4), "scale": numbers(4)}
LINEAR = {"coefficients": numbers(12), "intercepts": numbers(3)}
CLASSIFIER = {"outputs": "label scores", "classlabels_ints": [7, 3, 5], **LINEAR}
VECTORS = {"support_vectors": numbers(20), "coefficients": numbers(5), "rho": [0.3], "kernel_params": [0.5, 0.0, 3.0]}
TWO_CLASSES = {"outputs": "label scores", "classlabels_ints": [7, 3], "vectors_per_class": [2, 3], **VECTORS}
DEFINED = {
    "scaler": ("Scaler", [ROWS], SCALER),
    "scaler of doubles": ("Scaler", [DOUBLES], SCALER),
    "scaler of integers": ("Scaler", [INTEGERS], {"offset": [0.5], "scale": [3.0]}),
    "scaler of a vector": ("Scaler", [VECTOR], SCALER),
    **{f"{norm} norm": ("Normalizer", [ROWS], {"norm": norm}) for norm in ("MAX", "L1", "L2")},
    "binarizer": ("Binarizer", [ROWS], {"threshold": 0.5}),
    "imputer": ("Imputer", [WITH_NAN], {"replaced_value_float": np.nan, "imputed_value_floats": numbers(4)}),
    "imputer of zeros": ("Imputer", [ROWS], {"replaced_value_float": 0.0, "imputed_value_floats": [9.0]}),
    "imputer of integers": ("Imputer", [INTEGERS], {"replaced_value_int64": -1, "imputed_value_int64s": [9]}),
    "columns": ("ArrayFeatureExtractor", [ROWS, Weight([[3], [0]])], {}),
    "elements": ("ArrayFeatureExtractor", [VECTOR, Dynamic([3, 0, 0], "K")], {}),
    "categories": ("OneHotEncoder", [ROWS], {"cats_int64s": [0, 2, -1]}),
    "regressor": ("LinearRegressor", [ROWS], {"targets": 3, **LINEAR}),
    "regressor of a vector": ("LinearRegressor", [VECTOR], {"coefficients": numbers(4)}),
    "classifier": ("LinearClassifier", [INTEGERS], CLASSIFIER),
    "logistic": ("LinearClassifier", [ROWS], {"post_transform": "LOGISTIC", **CLASSIFIER}),
    "softmax": ("LinearClassifier", [ROWS], {"post_transform": "SOFTMAX", **CLASSIFIER}),
    "support vectors": ("SVMRegressor", [ROWS], {"n_supports": 5, **VECTORS}),
    "one class": ("SVMRegressor", [ROWS], {"n_supports": 5, "one_class": 1, **VECTORS}),
    "two classes": ("SVMClassifier", [ROWS], TWO_CLASSES),
}
STUMP = {
    "nodes_treeids": [0, 0, 0], "nodes_nodeids": [0, 1, 2], "nodes_featureids": [0, 0, 0],
    "nodes_modes": ["BRANCH_LT", "LEAF", "LEAF"], "nodes_values": [0.5, 0.0, 0.0],
    "nodes_truenodeids": [1, 0, 0], "nodes_falsenodeids": [2, 0, 0],
}  # fmt: skip


def leaves_of(kind):
    return {f"{kind}_treeids": [0, 0], f"{kind}_nodeids": [1, 2], f"{kind}_ids": [0, 1], f"{kind}_weights": [1.0, 2.0]}


FOUR_CLASSES = {"classlabels_ints": [0, 1, 2, 3], "vectors_per_class": [2, 1, 1, 1], "coefficients": numbers(15)}
UNDEFINED = {
    "tree": ("TreeEnsembleRegressor", [DOUBLES], {"n_targets": 2, **STUMP, **leaves_of("target")}),
    "tree of labels": (
        "TreeEnsembleClassifier",
        [ROWS],
        {"outputs": "label scores", "classlabels_strings": ["a", "b", "c"], **STUMP, **leaves_of("class")},
    ),
    "pairs of classes": ("SVMClassifier", [ROWS], {**TWO_CLASSES, **FOUR_CLASSES, "rho": numbers(6)}),
    "probabilities": ("SVMClassifier", [ROWS], {**TWO_CLASSES, "prob_a": [1.0], "prob_b": [0.0]}),
    "one score": (
        "LinearClassifier",
        [ROWS],
        {**CLASSIFIER, "classlabels_ints": [0, 1], "coefficients": numbers(4), "intercepts": [0.0]},
    ),
    "joined": ("FeatureVectorizer", [ROWS, WITH_NAN], {"inputdimensions": [4, 6]}),
    "encoded": ("LabelEncoder", [INTEGERS], {"keys_int64s": [1], "values_floats": [0.5]}),
}


@pytest.mark.parametrize("opset", [11, 18])
@pytest.mark.parametrize(("op", "operands", "attrs"), DEFINED.values(), ids=DEFINED)
def test_definition(op, operands, attrs, opset):
    agrees(f"ai.onnx.ml.{op}", *operands, opset=opset, **attrs)


@pytest.mark.parametrize(("op", "operands", "attrs"), (DEFINED | UNDEFINED).values(), ids=DEFINED | UNDEFINED)
def test_shapes_need_no_definition(op, operands, attrs):
    model, feed = call(f"ai.onnx.ml.{op}", *operands, opset=9, **attrs)
    assert_types(model, feed, session(model).run(None, feed))
    Shapes(editable := from_proto(model))
    assert all(is_resolved(dim) for value in editable.graph.outputs for dim in value.shape)


@pytest.mark.parametrize("name", ["scaler", "L2 norm", "imputer", "softmax", "two classes"])
def test_tensorrt_gets_the_definition(name):
    op, operands, attrs = DEFINED[name]
    model, feed = declared(f"ai.onnx.ml.{op}", *operands, **attrs)
    result = optimized(model, target="tensorrt")
    assert op not in ops(result)
    assert not blockers(result)
    for expected, actual in zip(session(model).run(None, feed), session(result).run(None, feed), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_what_is_not_covered():
    refused("not linear", "ai.onnx.ml.SVMRegressor", ROWS, n_supports=5, kernel_type="RBF", **VECTORS)
    refused("no output", "ai.onnx.ml.LinearClassifier", ROWS, post_transform="PROBIT", **CLASSIFIER)
    refused("no rows", "ai.onnx.ml.Normalizer", floats(2, 3, 4), norm="L1")
