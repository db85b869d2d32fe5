import os
from pathlib import Path

import pytest

from onnxopt.errors import BackendUnavailableError
from onnxopt.runtime import ort
from onnxopt.runtime.settings import EngineOptions
from onnxopt.targets.tensorrt.runtime.engines import trials
from tests.tensorrt_support import HAS_RTX, RealBuilder

OLD_RUNTIME_DEFECTS = {
    "Einsum<equation=": "Einsum crashes on an empty tensor",
    "noop_with_empty_axes": "a reduction over no axes fails",
    "test_overloads": "it ignores a function's overload",
    "test_random_programs": "padding an empty tensor gives undefined elements",
    "test_fp16_stays_in_range": "it rounds fp16 in other places",
    "test_the_page_in_a_browser[bench": "its profile is no JSON where a name has a quotation mark",
    "awkward_tensor_and_dim_names": "the onnx of its time cannot parse quoted names",
    "test_a_name_that_is_an_expression": "the onnx of its time cannot parse quoted names",
    "int8-21]": "its quantized pools are wrong at opset 21",
    "test_softmax[1-13-18-int8]": "its QLinearSoftmax is wrong for int8 along an inner axis",
    "b[N,256,256] c[256,256]": "MatMul cannot broadcast to an empty batch",
    "test_a_constant_vector_becomes_a_column": "MatMul cannot broadcast to an empty batch",
    "test_empty_tensors[integer matmul]": "MatMul cannot broadcast to an empty batch",
    "rewritten[DeformConv]": "it has no DeformConv",
    "col2im]": "its Col2Im is wrong with these attributes",
    "real inverse dft]": "it has no one-sided inverse DFT",
    "test_and_so_do_these_forms[Resize": "it has no blocked Resize at this opset",
    "test_prelu_in_parts_keeps_infinities": "its PRelu makes NaN of an infinity",
    "tests/random_graphs": "it crashes on some of the originals",
    "tests/test_conformance.py": "it lacks many of the operators",
}
"""The tests that ONNX Runtime 1.22 cannot judge, by a part of their names."""


def pytest_collection_modifyitems(items):
    if ort.library().__version__.startswith("1.22."):
        for item in items:
            for part, defect in OLD_RUNTIME_DEFECTS.items():
                if part in item.nodeid:
                    item.add_marker(pytest.mark.skip(reason=f"ONNX Runtime 1.22: {defect}"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    try:
        return (yield)
    except BackendUnavailableError as error:
        if item.get_closest_marker("gpu"):  # a machine with a GPU may have only one of the backends
            pytest.skip(str(error))
        raise
    except Exception as error:
        if "Unsupported model IR version: 11" in str(error) and ort.library().__version__.startswith("1.22."):
            pytest.skip("ONNX Runtime 1.22 has no opset 23")
        raise


@pytest.fixture(autouse=True, scope="session")
def own_environment(tmp_path_factory):
    """Tests neither read nor fill the user's cache, and the commands that they start are this checkout's."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ONNXOPT_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("COLUMNS", raising=False)
        patch.setenv("PYTHONPATH", str(Path(__file__).parent.parent), prepend=os.pathsep)
        yield


@pytest.fixture(scope="session")
def builder(tmp_path_factory):
    """TensorRT-RTX's builder, in one process for all the tests that only ask whether a model builds."""
    if not HAS_RTX:
        pytest.skip("the rtx extra is not installed")
    with trials(EngineOptions(detailed=True)) as trial:
        yield RealBuilder(trial, tmp_path_factory.mktemp("trials"))
