"""Users' files other than models: writing them safely, and reading them with clear errors."""
