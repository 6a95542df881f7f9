"""Text formats: what CSV and JSON share, which is finding rows and typing their values."""
