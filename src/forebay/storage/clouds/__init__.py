"""One file for each kind of store: where it is, and how the user signs in to it."""
