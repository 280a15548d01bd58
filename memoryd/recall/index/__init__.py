"""The in-memory keyword and vector index of each space."""
