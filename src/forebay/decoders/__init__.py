"""Turn a file's bytes into pixels, fused with cropping and resizing."""
