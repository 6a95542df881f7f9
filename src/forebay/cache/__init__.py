"""The machine's shared entries: filled once, verified, bounded."""
