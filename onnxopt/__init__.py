"""onnxopt makes ONNX models measurably faster, never changes their meaning, and shows both.

The names here are the whole public API. Each is imported on first use, so importing the package costs nothing.
"""

from onnxopt.errors import BackendUnavailableError, InputError, OnnxoptError

TYPE_CHECKING = False  # importing `typing` takes a while, and the command line cannot handle Ctrl-C yet

if TYPE_CHECKING:
    from onnxopt.ops.custom import TensorType as TensorType
    from onnxopt.ops.custom import shape_function as shape_function
    from onnxopt.runtime.tensorrt.options import EngineOptions as EngineOptions
    from onnxopt.workflows.bench import BenchResult as BenchResult
    from onnxopt.workflows.bench import bench as bench
    from onnxopt.workflows.build import BuildResult as BuildResult
    from onnxopt.workflows.build import build as build
    from onnxopt.workflows.check import check as check
    from onnxopt.workflows.check.results import CheckResult as CheckResult
    from onnxopt.workflows.compare import CompareResult as CompareResult
    from onnxopt.workflows.compare import compare as compare
    from onnxopt.workflows.doctor import DoctorResult as DoctorResult
    from onnxopt.workflows.doctor import doctor as doctor
    from onnxopt.workflows.inspect import InspectResult as InspectResult
    from onnxopt.workflows.inspect import inspect as inspect
    from onnxopt.workflows.optimize import OptimizeResult as OptimizeResult
    from onnxopt.workflows.optimize import optimize as optimize
    from onnxopt.workflows.partition import PartitionResult as PartitionResult
    from onnxopt.workflows.partition import partition as partition

_EXPORTS = {
    "onnxopt.ops.custom": ("shape_function", "TensorType"),
    "onnxopt.workflows.check": ("check", "CheckResult"),
    "onnxopt.runtime.tensorrt.options": ("EngineOptions",),
    "onnxopt.workflows.bench": ("bench", "BenchResult"),
    "onnxopt.workflows.build": ("build", "BuildResult"),
    "onnxopt.workflows.compare": ("compare", "CompareResult"),
    "onnxopt.workflows.doctor": ("doctor", "DoctorResult"),
    "onnxopt.workflows.inspect": ("inspect", "InspectResult"),
    "onnxopt.workflows.optimize": ("optimize", "OptimizeResult"),
    "onnxopt.workflows.partition": ("partition", "PartitionResult"),
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names}

__all__ = ["BackendUnavailableError", "InputError", "OnnxoptError"]
__all__ += _HOMES


def __dir__() -> list[str]:
    return __all__


if not TYPE_CHECKING:  # a type checker would take every misspelt name for one of these

    def __getattr__(name):
        import importlib

        if name not in _HOMES:
            raise AttributeError(f"module 'onnxopt' has no attribute {name!r}")
        return getattr(importlib.import_module(_HOMES[name]), name)
