"""The members of zips and tars."""
