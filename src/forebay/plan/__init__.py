"""What is read of a dataset, and in which order."""
