"""Records, the state table, errors and settings."""
