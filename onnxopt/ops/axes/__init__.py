"""The role of each axis of each operator, and how the operator is written once its axes have moved."""
