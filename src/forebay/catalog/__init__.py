"""Which of the listed files make a dataset, and their labels."""
