"""What is done to samples after they are drawn."""
