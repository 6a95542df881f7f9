"""WebDataset: tars in which the members that share a name, up to its first dot, are a sample."""
