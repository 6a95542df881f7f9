"""Which sample comes when, as pure functions of integers."""
