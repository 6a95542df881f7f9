"""Remote stores. `remote.Remote` is the way in, and each kind of store is a `Cloud`."""
