"""No runtime in particular: a rewrite must help the CPU provider or TensorRT, and harm neither on any processor."""
