"""onnxopt makes ONNX models measurably faster, never changes their meaning, and shows both."""
