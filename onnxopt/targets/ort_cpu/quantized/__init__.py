"""Eight and four bits in ONNX Runtime's own operators.

Products take the step of their activations at run time, since fixed steps ruin transformers. Convolutions take fixed
ones, since ConvInteger is far slower than fp32.
"""
