"""What is read, which steps run, and the samplers."""
