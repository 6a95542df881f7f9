"""The types of a table's columns, and how decoded rows are kept in the cache."""
