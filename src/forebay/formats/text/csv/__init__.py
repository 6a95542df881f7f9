"""CSV and TSV: the dialect, the header and the types are guessed from a sample."""
