"""The public `read_*` functions."""
