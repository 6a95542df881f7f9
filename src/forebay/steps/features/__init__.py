"""Turn the columns of a table into what a model takes."""
