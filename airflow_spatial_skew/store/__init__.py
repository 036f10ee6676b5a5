"""The catalog, and our own state in it."""
