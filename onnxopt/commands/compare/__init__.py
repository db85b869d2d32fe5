"""Whether two models agree on the same inputs, and where they first part if they do not."""
