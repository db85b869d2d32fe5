"""Sample inputs: what a model takes, the ones that the user gives, and generated ones."""

from collections.abc import Mapping
from typing import Any, TypeAlias

Feed: TypeAlias = Mapping[str, Any]
"""What a runtime is given for one run: arrays by input name. A sequence is a list, and a map a dict."""
