"""Seeded random graphs, optimized and held against the original. `python -m tests.random_graphs --help` runs many."""
