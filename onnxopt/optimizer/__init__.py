"""The `optimize` command: prepare, make a candidate, verify it, lower its precision, select, save."""
