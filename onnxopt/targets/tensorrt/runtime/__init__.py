"""TensorRT 10, 11 and RTX: building engines, reading their kernels, and running them."""
