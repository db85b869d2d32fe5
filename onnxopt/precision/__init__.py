"""Lower precisions: what is asked for, the search that all of them share, and the conversion to 16 bits."""
