"""Passes towards a normal form. None needs the cost model, because none can make a model slower."""

from onnxopt.passes.cleanup.branches import BRANCHES
from onnxopt.passes.cleanup.dead import DCE
from onnxopt.passes.cleanup.duplicates import CSE, DEDUPE
from onnxopt.passes.cleanup.fold import FOLD
from onnxopt.passes.cleanup.inline import INLINE
from onnxopt.passes.cleanup.noop import NOOP
from onnxopt.passes.cleanup.shapes import SHAPES

CLEANUP_PASSES = (INLINE, BRANCHES, NOOP, SHAPES, FOLD, DEDUPE, CSE, DCE)
