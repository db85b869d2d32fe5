"""The places where a model will run. Each is one folder here, which holds all that is particular to it.

This module imports nothing heavy, so that `--help` is quick.
"""

import pkgutil

TARGETS = tuple(found.name.replace("_", "-") for found in pkgutil.iter_modules(__path__) if found.ispkg)
