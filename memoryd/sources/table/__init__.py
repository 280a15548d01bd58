"""Following another application's message table."""
