"""Which ranks a job has, and the messages between them."""
