"""Runs a model that TensorRT cannot build whole as a chain of engines and ONNX pieces."""
