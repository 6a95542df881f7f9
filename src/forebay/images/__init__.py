"""Decoding fused with cropping and resizing."""
