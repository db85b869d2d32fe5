"""What a model costs on each target, kept current as it is edited."""

from onnxopt.analysis.cost.ledger import Cost, Ledger
from onnxopt.analysis.cost.work import Kind, Work, work

__all__ = ["Cost", "Kind", "Ledger", "Work", "work"]
