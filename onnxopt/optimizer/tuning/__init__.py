"""Tuning: measuring what the cost model only estimates."""
