"""What TensorRT cannot build: the table of its limits, and the blockers that it finds in a model."""

from onnxopt.targets.tensorrt.limits.blockers import PARTITION, Blocker, find_blockers

__all__ = ["PARTITION", "Blocker", "find_blockers"]
