"""The sizes that a model's inputs may have: constraints on their dimensions, and a solver. No ONNX is in here.

A solution only ever picks examples. No rewrite may rest on one.
"""

from onnxopt.sizing.constraints import Constraint, Flags, Relation, Sizes, Strength, size_of
from onnxopt.sizing.inputs import CacheStep, input_space
from onnxopt.sizing.space import Accepted, Role, SizeSpace

__all__ = [
    "Accepted",
    "CacheStep",
    "Constraint",
    "Flags",
    "Relation",
    "Role",
    "SizeSpace",
    "Sizes",
    "Strength",
    "input_space",
    "size_of",
]  # fmt: skip
