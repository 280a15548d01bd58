"""Queries on spaces, tokens, leases, usage and shared state."""
