"""Lower precisions: what is asked for, the search that all of them share, and the conversion to 16 bits."""

from onnxopt.precision.half.conversion import NAMED, NEEDED, Conversion, Kept, convert
from onnxopt.precision.request import Request

__all__ = ["NAMED", "NEEDED", "Conversion", "Kept", "Request", "convert"]
