"""Eight and four bits: where a model can have them, what they do to its numbers, and how to write them."""
