"""What a model costs on each target, kept current as it is edited."""

from onnxopt.analysis.cost.ledger import Cost, Ledger

__all__ = ["Cost", "Ledger"]
