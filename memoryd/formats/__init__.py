"""Parsing and serialization of lorebook and character card files."""
