"""One file a format. Each decodes the bytes that it is given and does no I/O of its own."""
