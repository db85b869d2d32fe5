"""What every rewrite must preserve, whether it is cost-guarded or not.

The engine asks each invariant about a whole transaction just before it commits, so no rule needs a guard of its own.
"""

from onnxopt.passes.invariants.change import Change, Invariant
from onnxopt.passes.invariants.loading import LoadingSurvives
from onnxopt.passes.invariants.sparsity import SparsitySurvives
from onnxopt.passes.invariants.target import KernelsExist, PinsSurvive

__all__ = ["Change", "Invariant", "KernelsExist", "LoadingSurvives", "PinsSurvive", "SparsitySurvives"]
