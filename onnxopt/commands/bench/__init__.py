"""The `bench` command: the latency and agreement of any number of models, on each backend and at each size."""
