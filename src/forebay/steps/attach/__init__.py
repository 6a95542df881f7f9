"""Add to each row the file that it names."""
