"""The canonical form of shuffles, labelled axes and strides over symbolic dimensions. Nothing here knows of ONNX."""

from onnxopt.layout.shuffle import Shuffle, Step, refine

__all__ = ["Shuffle", "Step", "refine"]
