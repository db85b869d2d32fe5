"""TensorRT, classic or RTX."""
