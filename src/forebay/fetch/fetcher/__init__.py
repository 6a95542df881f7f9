"""The helper process that makes all requests to the network."""
