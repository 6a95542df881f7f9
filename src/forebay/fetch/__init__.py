"""The one process that uses the network, and the way to ask it for bytes."""
