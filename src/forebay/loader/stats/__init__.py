"""Measure where the training loop waits, and say what would help."""
