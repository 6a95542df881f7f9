"""What every kind of store is built from: requests, credentials and options."""
