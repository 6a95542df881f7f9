"""What passes from a source through the steps to a batch."""
