"""ONNX Runtime and TensorRT behind one small protocol, with feeds, comparison and timing.

Child processes import this package, so it imports nothing itself.
"""
