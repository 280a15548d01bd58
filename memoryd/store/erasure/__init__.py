"""Queries that erase text permanently."""
