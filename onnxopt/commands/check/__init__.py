"""Golden-model checks for CI."""
