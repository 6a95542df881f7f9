"""Files for other machines and other code: a server, a mount, `open` and `local_path`."""
