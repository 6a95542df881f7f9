"""Sources that keep some of another source's samples."""
