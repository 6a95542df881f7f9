"""Turn what the user names into a list of files."""
