"""Look inside users' functions, to seed them and to notice when they change."""
