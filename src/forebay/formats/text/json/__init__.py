"""JSON Lines, and JSON documents, whose records are read as if they were lines."""
