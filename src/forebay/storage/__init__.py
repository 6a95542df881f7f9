"""Sources become frozen listings; files are read by byte range."""
