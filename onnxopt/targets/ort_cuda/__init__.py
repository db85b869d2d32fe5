"""ONNX Runtime's CUDA provider. All that is known of it here is read from its source, and none of it is timed."""
