"""Rewrites, one family to a subpackage, and the engine that applies them."""
