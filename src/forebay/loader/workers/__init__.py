"""Turn stored samples into batches, in worker processes or in a thread."""
