"""Readers, and the immutable description of a dataset's steps."""
