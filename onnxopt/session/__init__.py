"""What every command works with: a model, its samples, a scratch folder and a child process for ONNX Runtime."""

from onnxopt.session.session import Session
from onnxopt.session.workspace import Workspace

__all__ = ["Session", "Workspace"]
