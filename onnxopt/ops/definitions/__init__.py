"""Fused operators, each defined once as a function in ONNX's text syntax. The `.onnxtxt` files here hold them all."""
