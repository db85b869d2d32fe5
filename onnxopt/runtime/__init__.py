"""ONNX Runtime and TensorRT behind one small protocol, with samples, comparison and timing.

Child processes import this package, so it imports nothing itself.
"""
