"""Queries behind the search index and prompt assembly."""
