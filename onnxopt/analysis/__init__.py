"""Read-only facts about a model."""
