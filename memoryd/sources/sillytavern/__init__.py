"""Readers of SillyTavern's data directory."""
