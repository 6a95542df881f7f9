"""Show samples in a notebook or as one picture."""
